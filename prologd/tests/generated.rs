//! Keeps the man pages and the bash completion in step with the programs. `make generated` rewrites
//! them.

#![allow(clippy::unwrap_used)]

use std::path::{Path, PathBuf};

use clap::{Command, CommandFactory};
use clap_mangen::Man;
use gpu_mode_core::config::{KEYS, rule_keys};

fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

fn read(path: &str) -> String {
    std::fs::read_to_string(in_repository(path)).unwrap()
}

fn assert_current(path: &str, expected: &str) {
    if std::env::var_os("REWRITE").is_some() {
        std::fs::write(in_repository(path), expected).unwrap();
    }
    assert!(
        read(path) == expected,
        "{path} is out of date; run `make generated`"
    );
}

/// `gpu-mode` without the subcommands that only the plugin uses.
fn public_command() -> Command {
    let all = prologd::cli::Cli::command();
    let public = all
        .get_subcommands()
        .filter(|command| !command.is_hide_set())
        .cloned();
    Command::new("gpu-mode")
        .about(all.get_about().unwrap().clone())
        .version(env!("CARGO_PKG_VERSION"))
        .subcommands(public)
}

type Section = fn(&Man, &mut dyn std::io::Write) -> std::io::Result<()>;

/// Some sections of a page, without the preamble that the generator puts before each.
fn sections(man: &Man, render: &[Section]) -> String {
    let mut roff = Vec::new();
    render
        .iter()
        .for_each(|section| section(man, &mut roff).unwrap());
    let roff = String::from_utf8(roff).unwrap().replace("\\*(Aq", "\\(aq");
    roff.lines()
        .filter(|line| !line.contains(".ds Aq"))
        .map(|line| format!("{}\n", line.trim_end()))
        .collect()
}

#[test]
fn the_commands_page_is_current() {
    let command = public_command();
    let mut page = sections(
        &Man::new(command.clone()),
        &[Man::render_title, Man::render_name_section],
    );
    page += &read("packaging/man/gpu-mode.1.head");
    for subcommand in command.get_subcommands() {
        let man = Man::new(subcommand.clone().disable_help_flag(true));
        let text = sections(
            &man,
            &[
                Man::render_synopsis_section,
                Man::render_description_section,
                Man::render_options_section,
            ],
        );
        let heading = format!(".SS {}\n", subcommand.get_name());
        page += &text
            .replace(".SH SYNOPSIS\n", &heading)
            .replace(".SH DESCRIPTION\n", ".PP\n")
            .replace(".SH OPTIONS\n", "");
    }
    assert_current(
        "packaging/man/gpu-mode.1",
        &(page + &read("packaging/man/gpu-mode.1.tail")),
    );
}

#[test]
fn the_daemons_page_is_current() {
    let man = Man::new(gpu_mode_daemon::DaemonCli::command()).section("8");
    let parts = [
        Man::render_title,
        Man::render_name_section,
        Man::render_description_section,
        Man::render_options_section,
    ];
    assert_current(
        "packaging/man/prologd.8",
        &(sections(&man, &parts) + &read("packaging/man/prologd.8.tail")),
    );
}

#[test]
fn the_completion_is_current() {
    let mut script = Vec::new();
    // Given a name with a hyphen, the generator writes a script that completes no subcommand's
    // flags.
    let mut command = public_command()
        .name("gpumode")
        .disable_help_subcommand(true);
    clap_complete::generate(
        clap_complete::Shell::Bash,
        &mut command,
        "gpumode",
        &mut script,
    );
    assert_current(
        "packaging/gpu-mode.bash",
        &String::from_utf8(script)
            .unwrap()
            .replace(" gpumode\n", " gpu-mode\n"),
    );
}

#[test]
fn completion_offers_each_commands_flags() {
    let script = "source $0; COMP_WORDS=(gpu-mode check-config --j); COMP_CWORD=2
        $(complete -p gpu-mode | grep -o '_gpu[^ ]*') gpu-mode --j check-config; echo ${COMPREPLY[*]}";
    let bash = std::process::Command::new("bash")
        .arg("-c")
        .arg(script)
        .arg(in_repository("packaging/gpu-mode.bash"))
        .output();
    assert_eq!(String::from_utf8(bash.unwrap().stdout).unwrap(), "--json\n");
}

#[test]
fn every_key_is_in_the_configurations_page_and_the_reference() {
    let (page, reference) = (
        read("packaging/man/prologd.toml.5"),
        read("docs/reference.md"),
    );
    for key in KEYS
        .iter()
        .chain(&rule_keys())
        .filter(|key| **key != "rule")
    {
        assert!(
            page.lines()
                .any(|line| line.starts_with(".B") && line.contains(key)),
            "prologd.toml.5 lacks {key}"
        );
        assert!(
            reference.contains(&format!("`{key}`")),
            "reference.md lacks {key}"
        );
    }
}
