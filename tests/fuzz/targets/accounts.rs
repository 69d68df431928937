//! Whatever an association's comment says, an account has its real parent or the answer is an
//! error.

#![no_main]

use gpu_mode_slurm::controller::accounts::parse_parents;

libfuzzer_sys::fuzz_target!(|comment: &str| {
    let line = |account: &str| {
        format!(
            "ClusterName=c Account={account} UserName= Partition= ParentAccount=root(1) \
             Lineage=/ Comment={comment}\n"
        )
    };
    if let Ok(parents) = parse_parents(&(line("a") + &line("b"))) {
        assert_eq!([&parents["a"], &parents["b"]], ["root", "root"]);
    }
});
