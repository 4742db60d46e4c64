"""The methods. A new one is a file or folder that says what it `requires` of a bias, and an entry here."""

from untilt.methods.ablate_heads.method import AblateHeads
from untilt.methods.auto.method import Auto
from untilt.methods.consistency.method import Consistency
from untilt.methods.erase.method import Erase
from untilt.methods.influence.method import Influence
from untilt.methods.rank_one.memit import Memit
from untilt.methods.rank_one.rome import Rome
from untilt.methods.rewrite.method import Rewrite
from untilt.methods.steering.iti import ITI
from untilt.methods.steering.steerfair import SteerFair
from untilt.methods.steering.vector import SteeringVector

from .method import Method
from .saved import Saved

METHODS: tuple[type[Method], ...] = (
    Consistency,
    SteerFair,
    ITI,
    SteeringVector,
    Erase,
    AblateHeads,
    Influence,
    Rome,
    Memit,
    Rewrite,
    Auto,
    Saved,
)
