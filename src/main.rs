//! The `rekindle` binary.

fn main() -> std::process::ExitCode {
    rekindle::run_command_line(&rekindle::policy::Policies::default())
}
