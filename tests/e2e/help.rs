//! `--help` and shell completions.

use std::process::Command;

use crate::harness::run;

#[test]
fn every_subcommand_has_examples() {
    let help = run(&["--help"]).stdout;
    let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1).take_while(|line| !line.is_empty());
    let names: Vec<_> =
        listed.filter(|line| !line.starts_with("   ")).filter_map(|line| line.split_whitespace().next()).collect();
    assert!(names.contains(&"serve") && names.contains(&"study"), "{help}");
    for name in names.into_iter().filter(|name| *name != "help") {
        let help = run(&[name, "--help"]).stdout;
        let examples = help.split_once("Examples:").map_or("", |(_, examples)| examples);
        assert!(examples.contains(&format!("rekindle {name}")), "{help}");
    }
}

#[test]
fn bash_completes_subcommands_and_flags() {
    let script = run(&["completions", "bash"]).stdout;
    for (words, expected) in [("probe det", "determinism"), ("serve --kv-off", "--kv-offloading-size")] {
        let complete = format!(
            "{script}\nCOMP_WORDS=(rekindle {words}); COMP_CWORD=2\n\
             _rekindle rekindle \"${{COMP_WORDS[2]}}\" \"${{COMP_WORDS[1]}}\"; echo \"${{COMPREPLY[@]}}\""
        );
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, complete).unwrap();
        let output = Command::new("bash").arg(file.path()).output().unwrap();
        assert_eq!(String::from_utf8(output.stdout).unwrap().trim(), expected);
    }
}
