"""Language models and classifiers: loading, hook points and tokenising. They know nothing of bias."""

from untilt.model.architecture import ATTN_OUT, EMBED, MLP_OUT, MLP_POST, RESID_POST, RESID_PRE, Architecture, Z, point
from untilt.model.classifier import Classifier, ClassifierSpec, Reading, modality_of_input
from untilt.model.editable import Editable, Snapshot, check_length, is_edited
from untilt.model.generation import generate, written_tokens
from untilt.model.heads import Head, HeadName
from untilt.model.layout import Layout
from untilt.model.linear import in_features, is_plain, matrix, oriented, state_key
from untilt.model.loading import Checkpoint, load, quiet_transformers
from untilt.model.model import Hook, Model, ModelSpec
from untilt.model.pictures import Picture, View, open_image
from untilt.model.queries import Prompt, Query, TokenLogProb, continuation
from untilt.model.sharing import total_of
from untilt.model.text import Tokens, shared_length
