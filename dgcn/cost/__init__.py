"""What a training run will cost on a grid, predicted from a trace of the model and statistics of the graph.

Trace the model and pass over the graph once, then ask about any number of grids:

    workload = Workload(trace_model(model, store.facts.num_features))
    prediction = predict(SampledGraph(store, workload), GridShape(4, 4))
"""
