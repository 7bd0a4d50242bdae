from dgcn.summa import SparseStep


def propagate(view, x, operator, training=True):
    return view.run(x, [SparseStep(view.flow, operator)], training=training)
