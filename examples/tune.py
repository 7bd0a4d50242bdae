"""Tune a GCN with Optuna, which ends hopeless trials early. It needs `pip install optuna`.

python examples/tune.py Cora --trials 30
"""

import argparse
from pathlib import Path

import optuna

import dgcn


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graph")
    parser.add_argument("--trials", type=int, default=30)
    parser.add_argument("--epochs", type=int, default=200)
    parser.add_argument("--out", type=Path, default="runs/tune")
    options = parser.parse_args(argv)

    def objective(trial):
        def report(line):
            trial.report(line["val_accuracy"], line["epoch"])
            if trial.should_prune():
                raise optuna.TrialPruned

        run = dgcn.fit(
            options.graph,
            hidden=trial.suggest_categorical("hidden", [16, 64, 256]),
            lr=trial.suggest_float("lr", 1e-4, 1e-1, log=True),
            dropout=trial.suggest_float("dropout", 0.0, 0.8),
            epochs=options.epochs,
            metric="accuracy",
            out=options.out / str(trial.number),
            quiet=True,
            callback=report,
        )
        return run.scores["val_accuracy"]

    pruner = optuna.pruners.MedianPruner(n_startup_trials=3, n_warmup_steps=options.epochs // 10)
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=0), pruner=pruner)
    study.optimize(objective, options.trials, catch=[dgcn.DivergenceError])
    print(study.best_params, dgcn.load(options.out / str(study.best_trial.number)))
    return study


if __name__ == "__main__":
    main()
