"""What a training run will cost on a grid, predicted without torch and without running it.

Survey the graph once for a workload, then ask about any number of grids:

    survey = survey_graph(store, Workload(layers=3, hidden=128))
    prediction = predict(survey, GridShape(4, 4))
"""

from dgcn.cost.choice import choose
from dgcn.cost.prediction import Prediction, predict
from dgcn.cost.random_graph import survey_sizes
from dgcn.cost.sampling import survey_graph
from dgcn.cost.survey import Sizes, Survey
from dgcn.cost.workload import Workload

__all__ = ["Prediction", "Sizes", "Survey", "Workload", "choose", "predict", "survey_graph", "survey_sizes"]
