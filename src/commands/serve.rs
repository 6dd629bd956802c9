//! `rekindle serve`

use std::io;
use std::process::ExitCode;

use anyhow::{Result, bail, ensure};
use rekindle_engine::Engine;
use rekindle_kvcache::Policies;
use rekindle_server::{ApiKey, ReasoningFormat, Server, ServerConfig, ToolCallFormat};
use tokio::sync::oneshot;

use crate::engine_args::EngineArgs;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    engine: EngineArgs,
    #[command(flatten)]
    http: HttpArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "HTTP")]
struct HttpArgs {
    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The port to listen on; 0 takes any free one
    #[arg(long, default_value_t = 8000)]
    port: u16,
    /// The names that requests may call the model by [default: MODEL]
    #[arg(long, value_name = "NAME", num_args = 1..)]
    served_model_name: Vec<String>,
    /// Every route but /health then needs this key as a bearer token; repeat the flag for several
    #[arg(long, value_name = "KEY", env = "VLLM_API_KEY", hide_env_values = true)]
    api_key: Vec<ApiKey>,
    /// How the model writes tool calls: hermes or none [default: by the chat template]
    #[arg(long, value_name = "NAME")]
    tool_call_parser: Option<ToolCallFormat>,
    /// How the model marks its thinking: qwen3, deepseek_r1 or none [default: by the chat template]
    #[arg(long, value_name = "NAME")]
    reasoning_parser: Option<ReasoningFormat>,
    /// vLLM's switch for what is always on here
    #[arg(long, hide = true)]
    enable_prompt_tokens_details: bool,
    /// vLLM's switch for what is always on here
    #[arg(long, hide = true)]
    enable_auto_tool_choice: bool,
}

pub fn run(Args { engine, http }: Args, policies: &Policies) -> Result<ExitCode> {
    let engine_config = engine.config(policies)?;
    // The names take every word up to the next flag, and the default model must not stand in for one that they took.
    let has_model = std::env::args_os().any(|word| word == *engine_config.model.model);
    ensure!(has_model || http.served_model_name.len() < 2, "give MODEL before --served-model-name");
    let server_config = ServerConfig {
        host: http.host,
        port: http.port,
        served_model_names: http.served_model_name,
        api_keys: http.api_key,
        tool_call_format: http.tool_call_parser,
        reasoning_format: http.reasoning_parser,
    };

    let runtime = tokio::runtime::Runtime::new()?;
    let server = runtime.block_on(Server::bind(&server_config))?;
    // Signals are caught only after this, so that Ctrl-C still ends a download at once.
    let engine = Engine::start(&engine_config)?;
    runtime.block_on(serve_until_stopped(server, engine))?;
    Ok(ExitCode::SUCCESS)
}

/// The first signal lets the requests in flight finish, and the second cuts them off.
async fn serve_until_stopped(server: Server, engine: Engine) -> Result<()> {
    let mut stop_signal = stop_signals()?;
    eprintln!("listening on http://{}", server.address());
    let (drain, draining) = oneshot::channel();
    let second_signal = async {
        stop_signal().await;
        tracing::info!("finishing the requests in flight; signal again to exit at once");
        _ = drain.send(());
        stop_signal().await;
    };
    tokio::select! {
        served = server.serve(engine, async { _ = draining.await }) => Ok(served?),
        () = second_signal => bail!("stopped by a second signal, with requests in flight"),
    }
}

/// A function that waits for the next Ctrl-C or SIGTERM.
#[cfg(unix)]
fn stop_signals() -> io::Result<impl AsyncFnMut()> {
    use tokio::signal::unix::{SignalKind, signal};
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    Ok(async move || {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}

#[cfg(not(unix))]
fn stop_signals() -> io::Result<impl AsyncFnMut()> {
    Ok(async || _ = tokio::signal::ctrl_c().await)
}
