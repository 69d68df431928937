fn main() {
    // Slurm and PAM call dlclose, after which destructors that Rust registered for its threads would
    // point at nothing.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
