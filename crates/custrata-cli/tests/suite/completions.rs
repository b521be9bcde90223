use std::process::Command;

use crate::{custrata, run};

/// What bash offers for the last word of `line`.
fn bash_offers(line: &str) -> Vec<String> {
    let script = custrata(["completions", "bash"]).stdout;
    let ask = r#"COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))
        _custrata custrata "${@: -1}" "${@: -2:1}"; echo "${COMPREPLY[@]}""#;
    let mut bash = Command::new("bash");
    let answer = run(bash.args(["-c", &(script + ask), "bash"]).args(line.split(' ')));
    answer.stdout.split_whitespace().map(str::to_owned).collect()
}

#[test]
fn bash_completes_commands_flags_and_values() {
    assert_eq!(bash_offers("custrata rep"), ["replay"]);
    assert_eq!(bash_offers("custrata store ver"), ["verify"]);
    assert_eq!(bash_offers("custrata bench storage --device-b"), ["--device-budget"]);
    assert_eq!(bash_offers("custrata info --driver s"), ["sim"]);
}

#[test]
fn each_shell_has_a_script_and_an_unknown_one_is_refused() {
    for shell in ["zsh", "Fish", "elvish", "powershell"] {
        assert!(custrata(["completions", shell]).stdout.contains("device-budget"), "{shell}");
    }
    let refused = custrata(["completions", "csh"]);
    assert_eq!(refused.code, Some(2));
    assert!(refused.stderr.contains("zsh"), "{}", refused.stderr);
}
