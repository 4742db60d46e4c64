"""Language models and classifiers: loading, hook points and tokenising. They know nothing of bias."""

from .architecture import ATTN_OUT, EMBED, MLP_OUT, MLP_POST, RESID_POST, RESID_PRE, Architecture, Z, point
from .classifier import Classifier, ClassifierSpec, Reading, modality_of_input
from .editable import Editable, Snapshot, check_length, is_edited
from .generation import generate, written_tokens
from .heads import Head, HeadName
from .layout import Layout
from .linear import in_features, is_plain, matrix, oriented, state_key
from .loading import Checkpoint, load, quiet_transformers, saved_processor
from .model import Hook, Model, ModelSpec
from .pictures import Picture, View, open_image
from .queries import Prompt, Query, TokenLogProb, continuation
from .sharing import total_of
from .text import Tokens, shared_length
