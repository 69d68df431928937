#!/bin/sh
# Ends a refused job when the helper, whose work this is, cannot run. Otherwise it would go on, in the wrong mode, on
# a node where no task starts. Arguments: slurmstepd's folder, the job to cancel, its verdict file, the message.
PATH=$1/../bin:$1:$PATH
# An array element can have the whole array's id.
job=$(timeout 60 squeue -h -a -t all -o '%A %i' -j "$2" | sed -n "s/^$2 //p")
[ "$job" ] || exit
timeout 60 scontrol update "JobId=$job" "AdminComment=$4"
sleep 2
[ -e "$3" ] && timeout 60 scontrol notify "$2" "$4"
sleep 1
[ -e "$3" ] && timeout 60 scancel "${job%+*}"
