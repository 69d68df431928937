#!/bin/bash
# Shows that the property test finds the faults that the design rules out. Each is put back into a copy of the source,
# one at a time, and the test must then fail. `make test-faults` runs this.
set -euo pipefail
cd "$(dirname "$0")/../../.."
copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
git ls-files | tar -cf - -T - | tar -xf - -C "$copy"
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$PWD/target}/faults
# Two of the faults need a rare order of events, which the seeds of `make check` do not reach.
export SEEDS=${SEEDS:-0..3000}
missed=0

run_the_test() {
    (cd "$copy" && RUST_BACKTRACE=0 "${CARGO:-cargo}" test --quiet --locked -p prologd --test promises)
}

# put_back DESCRIPTION FILE SED-SCRIPT
put_back() {
    local file=$copy/prologd/$2 output
    sed -i.sound -z -E "$3" "$file"
    if cmp -s "$file" "$file.sound"; then
        echo "$2 has changed, so this no longer applies: $1" >&2
        exit 1
    fi
    output=$(run_the_test 2>&1) || true
    cp "$file.sound" "$file"
    echo "$1"
    if grep -q '^seed [0-9]* failed' <<<"$output"; then
        echo "    found by $(grep -m1 -o '^seed [0-9]*' <<<"$output"): $(grep -m1 -A1 'panicked at' <<<"$output" | tail -n 1)"
    else
        echo "    NOT FOUND: $(grep -m1 -E '^error|^test result' <<<"$output")"
        missed=1
    fi
}

# A test that fails on the sound source would seem to find every fault. The copy is newer than any earlier build, so
# that cargo does not take the last run's fault for it.
find "$copy" -type f -exec touch {} +
run_the_test >/dev/null

put_back "1. A second run of the helper returns at once if the job is refused." \
    hooks/src/prolog.rs 's/Ok\(\(\)\) => known\.clone\(\),/Ok(()) => return Exit::Done,/'
put_back "2. reconcile does not make a cancel that was lost." \
    admin/src/reconcile.rs 's/stop_refused_jobs\(system, &running, &mut repairs\);//'
put_back "3. The helper stores an answer that a restore has overtaken." \
    job/src/verdict/transitions.rs 's/return Err\(Superseded\);//'
put_back "4a. A job keeps its verdict although its drift cannot be mended." \
    daemon/src/engine/undo.rs 's/engine\.revoke_lost_mode\(holding, problem\)/Ok(())/'
put_back "4b. Drift that cannot be mended does not drain the node." \
    core/src/consequence.rs 's/(\(Caller::Reconcile, Kind::GpuFault\) =>) drain_or/\1 /'
put_back "5. The records of a failed reclaim are lost when NVML does not load." \
    daemon/src/engine/reconcile.rs 's/Err\(problem\) => report\.add\(problem\.into\(\)\)/Err(problem) => return problem.into()/'
put_back "6a. An epilog that finds the daemon away logs nothing." \
    hooks/src/epilog.rs 's/log_what_is_left\(system, job_id, problem\);//'
put_back "6b. The next job starts in the mode that was left." \
    hooks/src/due.rs 's/ledger\.has_leftovers_for/false \&\& &/'
put_back "6c. A shard starts in the mode of a job that is known to be over." \
    core/src/ledger/mod.rs 's/!other\.is_share && other\.is_over/false \&\& &/'
put_back "7. A step is told of MPS although its GPUs went back while the daemon was asked." \
    ../spank-plugin/node/src/step.rs 's/ verdict = host\.jobs\(\)\.read\(step\.job_id\);/ verdict = verdict.filter(|_| mps_gpus.is_some()).or(host.jobs().read(step.job_id));/'
put_back "8. A step replaces the mode of one that is still running." \
    hooks/src/step.rs 's/closed\.ok_or_else\([^;]*;/closed;/'
put_back "9. A job whose default cannot be set runs without it." \
    hooks/src/due.rs 's/policy\.decide\(&facts, None\) !=/false \&\& &/'
put_back "10. A hold starts the script before the other nodes have its mode." \
    slurm/src/controller/listing.rs 's/reason != "None" \|\| eligible_time == "N\/A"/false/'
put_back "10b. The same, for a job that was held and released." \
    slurm/src/controller/glance.rs 's/&& !self\.values\("EligibleTime="\)[^\n]*//'
put_back "11. reconcile takes a job to be over under its processes." \
    slurm/src/controller/queries.rs 's/listed_pids\.lines\(\)/&.take(0)/'
exit "$missed"
