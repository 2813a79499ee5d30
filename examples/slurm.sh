#!/usr/bin/env bash
# Train on two nodes of four GPUs, and go on after each time limit or preemption:
#   sbatch examples/slurm.sh --config cvusa --data.root DIR
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gres=gpu:4
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

# As srun's --kill-on-bad-exit and --cpus-per-task. When one rank dies, NCCL would keep the others
# waiting, and SLURM 22.05 to 23.11 would give each a single core.
export SLURM_KILL_BAD_EXIT=1 SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK

runs="runs/job_$SLURM_JOB_ID" # a requeued job keeps its number
last=$(ls -t "$runs"/version_*/checkpoints/last.ckpt 2>/dev/null | head -n 1)
if [ -n "$last" ]; then
    srun cascadegan fit --ckpt_path "$last"
else
    srun cascadegan fit "$@" --trainer.default_root_dir "$runs" \
        --trainer.num_nodes "$SLURM_JOB_NUM_NODES" --trainer.devices "$SLURM_NTASKS_PER_NODE"
fi
status=$?

# The time limit is near, and the run has saved. srun may have killed the ranks that were slower to exit.
just_saved=$(find "$runs" -name last.ckpt -mmin -1 2>/dev/null)
if [ "$status" -eq $((128 + $(kill -l USR1))) ] || { [ "$status" -eq 137 ] && [ -n "$just_saved" ]; }; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
