#!/usr/bin/env bash
# Trains with one rank per GPU. Activate dgcn's environment, then pass the training flags after the script's name:
#   sbatch scripts/jobs/gpu.sbatch --graph stores/Reddit --out runs/reddit
# Options before its name override those below; keep --ntasks-per-node equal to --gpus-per-node.
# Avoid --gpus-per-task: it hides the ranks' GPUs from each other, and NCCL then often fails.
#SBATCH --job-name=dgcn
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=4
#SBATCH --time=01:00:00
# Started again after a pre-emption, a job with --overwrite would replace its own progress.
#SBATCH --no-requeue
#SBATCH --signal=USR1@120
set -euo pipefail

# Without --kill-on-bad-exit, a stalled rank would hold the nodes until the time limit.
srun --kill-on-bad-exit=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" python -m dgcn.train --device cuda "$@"
