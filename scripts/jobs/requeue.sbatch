#!/usr/bin/env bash
# Trains for longer than one time limit, and survives pre-emption: the job saves, queues itself again and resumes.
#   sbatch scripts/jobs/requeue.sbatch --graph stores/Reddit --epochs 100000
# The run is in runs/JOB_ID unless you pass --out. Options before the script's name override those below.
#SBATCH --job-name=dgcn
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --cpus-per-task=16
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# The warning must come early enough for one epoch and a checkpoint.
#SBATCH --signal=B:USR1@300
set -uo pipefail

warned=false
trap 'warned=true; scancel --signal=USR1 "$SLURM_JOB_ID"' USR1

# In the background, since the shell runs a trap only between commands or in `wait`.
srun --kill-on-bad-exit=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    python -m dgcn.train --resume --out "runs/$SLURM_JOB_ID" "$@" &
step=$!
while kill -0 "$step" 2> /dev/null; do wait "$step"; done
wait "$step"
status=$?

# A job that fails without a warning would only fail again.
if $warned && ((status != 0)); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
