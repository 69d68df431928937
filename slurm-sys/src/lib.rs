//! The part of `slurm/spank.h` that the plugin uses. The Slurm program that loads the plugin
//! supplies the symbols.

#![allow(unsafe_code, non_camel_case_types, non_upper_case_globals)]

include!(concat!(env!("OUT_DIR"), "/spank.rs"));
