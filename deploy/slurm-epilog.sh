#!/bin/sh
# In slurm.conf: Epilog=/etc/slurm/slurm-epilog.sh
# Keeps a diagnostic bundle if memprof finds a problem after a job, such as an orphaned process.

PATH=/usr/local/bin:/usr/bin:/bin
MEMPROF=memprof
BUNDLE_DIR=/var/lib/memprof/epilog
# Set DRAIN=1 to make Slurm drain the node when memprof finds a problem.
DRAIN=0
# shellcheck source=/dev/null
[ -r /etc/default/memprof-epilog ] && . /etc/default/memprof-epilog

# FOLDER is a deprecated name for BUNDLE_DIR.
bundle="${FOLDER:-$BUNDLE_DIR}/job-${SLURM_JOB_ID:?}-$(hostname)-$(date -u +%Y%m%dT%H%M%SZ)"
output=$(timeout 60 "$MEMPROF" diagnose --duration 0 --output "$bundle" 2>&1)
status=$?
if [ "$status" = 0 ]; then
    rm -rf "$bundle"
    exit 0
fi
echo "job $SLURM_JOB_ID: $output" | logger -t memprof-epilog
# A failure of memprof itself must not drain the node.
[ "$status" = 2 ] && exit "$DRAIN"
exit 0
