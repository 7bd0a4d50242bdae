#!/usr/bin/env bash
# Trains on CPU nodes. Activate dgcn's environment, then pass the training flags after the script's name:
#   sbatch scripts/jobs/cpu.sbatch --graph stores/Reddit --out runs/reddit
# Options before its name, such as --nodes=8 or --partition=NAME, override those below.
#SBATCH --job-name=dgcn
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --cpus-per-task=16
#SBATCH --time=01:00:00
# Started again after a pre-emption, a job with --overwrite would replace its own progress.
#SBATCH --no-requeue
#SBATCH --signal=USR1@120
set -euo pipefail

# Without --kill-on-bad-exit, a stalled rank would hold the nodes until the time limit.
srun --kill-on-bad-exit=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" python -m dgcn.train --device cpu "$@"
