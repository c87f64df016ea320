"""The models as scikit-learn estimators. They run the same rules and engine as the commands."""

from pipelines.estimators.lists import ListEstimator
from pipelines.estimators.matrices import MatrixEstimator
from pipelines.estimators.tensors import TensorEstimator
from pipelines.models.consensus import ConsensusNMFModel
from pipelines.models.convex import ConvexNMFModel
from pipelines.models.cp import CPModel
from pipelines.models.flexifact import FlexiFaCTModel
from pipelines.models.implicit import ImplicitALSModel
from pipelines.models.nmf import NMFModel
from pipelines.models.tri import TriFactorizationModel
from pipelines.serving.model import UnknownIdWarning as UnknownIdWarning


class NMF(MatrixEstimator):
    model_class = NMFModel


class ConsensusNMF(MatrixEstimator):
    model_class = ConsensusNMFModel


class ConvexNMF(MatrixEstimator):
    model_class = ConvexNMFModel


class TriFactorization(MatrixEstimator):
    model_class = TriFactorizationModel


class CP(TensorEstimator):
    model_class = CPModel


class ImplicitALS(ListEstimator):
    model_class = ImplicitALSModel


class FlexiFaCT(TensorEstimator):
    model_class = FlexiFaCTModel
