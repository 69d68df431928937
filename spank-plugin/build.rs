fn main() {
    // Slurm calls dlclose, after which destructors that Rust registered for its threads would point
    // at nothing.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
