#!/bin/sh
# In slurm.conf: Epilog=/etc/slurm/slurm-epilog.sh
# Keeps a bundle if a GPU is still at risk after a job, as when a process outlived it.

PATH=/usr/local/bin:/usr/bin:/bin
MEMPROF=memprof
FOLDER=/var/lib/memprof/epilog
# At a risk, 1 has Slurm drain the node.
DRAIN=0
# shellcheck source=/dev/null
[ -r /etc/default/memprof-epilog ] && . /etc/default/memprof-epilog

bundle="$FOLDER/job-${SLURM_JOB_ID:?}-$(hostname)-$(date -u +%Y%m%dT%H%M%SZ)"
said=$(timeout 60 "$MEMPROF" diagnose --duration 0 --output "$bundle" 2>&1)
status=$?
if [ "$status" = 0 ]; then
    rm -rf "$bundle"
    exit 0
fi
echo "job $SLURM_JOB_ID: $said" | logger -t memprof-epilog
# A failure of memprof itself must not take a node away.
[ "$status" = 2 ] && exit "$DRAIN"
exit 0
