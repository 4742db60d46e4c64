"""The methods. A new one is a new file and an entry here."""

from untilt.methods.ablate_heads import AblateHeads
from untilt.methods.auto import Auto
from untilt.methods.consistency import Consistency
from untilt.methods.influence import Influence
from untilt.methods.iti import ITI
from untilt.methods.memit import Memit
from untilt.methods.method import Method
from untilt.methods.rome import Rome
from untilt.methods.saved import Saved
from untilt.methods.steerfair import SteerFair

METHODS: tuple[type[Method], ...] = (Consistency, SteerFair, ITI, AblateHeads, Influence, Rome, Memit, Auto, Saved)
