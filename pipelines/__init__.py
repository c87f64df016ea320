"""What users run: `luigi --module pipelines TASK`, and `pipelines.load(RUN)` to read what it made."""

from pipelines.commands.evaluate import Evaluate as Evaluate
from pipelines.commands.fit import Fit as Fit
from pipelines.commands.fit import Iteration as Iteration
from pipelines.commands.fit import Subepoch
from pipelines.commands.ingest import Generate as Generate
from pipelines.commands.ingest import Ingest as Ingest
from pipelines.commands.predict import Predict as Predict
from pipelines.commands.recommend import Recommend as Recommend
from pipelines.commands.select_rank import SelectRank as SelectRank
from pipelines.commands.similar import Similar as Similar
from pipelines.commands.split import Split as Split
from pipelines.commands.transform import Transform as Transform
from pipelines.models.consensus import ConsensusNMFModel
from pipelines.models.convex import ConvexNMFModel
from pipelines.models.cp import CPModel
from pipelines.models.flexifact import FlexiFaCTModel
from pipelines.models.implicit import ImplicitALSModel
from pipelines.models.nmf import NMFModel
from pipelines.models.rule import Rule as Rule
from pipelines.models.tri import TriFactorizationModel
from pipelines.serving.model import load as load


class NMF(Fit):
    model_class = NMFModel


class ConsensusNMF(Fit):
    model_class = ConsensusNMFModel


class ConvexNMF(Fit):
    model_class = ConvexNMFModel


class TriFactorization(Fit):
    model_class = TriFactorizationModel


class CP(Fit):
    model_class = CPModel


class FlexiFaCT(Fit):
    model_class = FlexiFaCTModel


class ImplicitALS(Fit):
    model_class = ImplicitALSModel


class NMFIteration(Iteration):
    model_class = NMFModel


class ConvexNMFIteration(Iteration):
    model_class = ConvexNMFModel


class TriFactorizationIteration(Iteration):
    model_class = TriFactorizationModel


class FlexiFaCTSubepoch(Subepoch):
    model_class = FlexiFaCTModel
