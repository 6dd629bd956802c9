//! `rekindle serve`

use std::process::ExitCode;

use anyhow::Result;
use rekindle_engine::Engine;
use rekindle_server::{Server, ServerConfig};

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
}

pub fn run(Args { engine, http }: Args) -> Result<ExitCode> {
    let engine_config = engine.config()?;
    let HttpArgs { host, port, served_model_name: served_model_names } = http;
    let server_config = ServerConfig { host, port, served_model_names, ..ServerConfig::default() };

    let runtime = tokio::runtime::Runtime::new()?;
    let server = runtime.block_on(Server::bind(&server_config))?;
    let engine = Engine::start(&engine_config)?;
    eprintln!("listening on http://{}", server.address());
    runtime.block_on(server.serve(engine, async { _ = tokio::signal::ctrl_c().await }))?;
    Ok(ExitCode::SUCCESS)
}
