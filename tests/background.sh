# shellcheck shell=bash
# Functions that run jobs beside the tests. tests/run and .ci/run source this file.

job_logs=$(mktemp -d)
declare -A job_ids=()

# start_job NAME COMMAND...: runs a command or a function in the background, and keeps its output for finish_job.
start_job() {
    local name=$1
    shift
    # With job control, it has a process group that can be ended whole.
    set -m
    "$@" </dev/null &>"$job_logs/$name" &
    set +m
    job_ids[$name]=$!
}

# finish_job NAME: waits for a job, prints its output, and returns its status.
finish_job() {
    local result=0
    printf '==> Waiting for the %s\n' "$1" >&2
    wait "${job_ids[$1]}" || result=$?
    unset 'job_ids[$1]'
    cat "$job_logs/$1"
    ((result == 0)) || printf '\n!!! FAILED: the %s\n' "$1" >&2
    return "$result"
}

# in_idle_time COMMAND...: for start_job. The command gets only the processor time that the other work leaves.
in_idle_time() {
    chrt --idle --pid 0 "$BASHPID"
    "$@"
}

# Ends the unfinished jobs. Whatever else runs in the background, such as dpkg, is waited for.
end_jobs() {
    local id
    for id in "${job_ids[@]}"; do kill -- "-$id" 2>/dev/null || true; done
    wait
    rm -rf "$job_logs"
}
trap end_jobs EXIT
