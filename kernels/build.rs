//! With the `cuda` feature, compiles the kernels into one module that the crate embeds.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

/// Machine code runs on later GPUs of the same major version, and on drivers older than the toolkit. Any newer GPU
/// compiles the PTX when it starts.
const TARGETS: [&str; 4] = [
    "arch=compute_80,code=sm_80",
    "arch=compute_89,code=sm_89",
    "arch=compute_90,code=sm_90",
    "arch=compute_90,code=compute_90",
];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=build.rs");
    if env::var_os("CARGO_FEATURE_CUDA").is_none() {
        return Ok(());
    }
    println!("cargo::rerun-if-env-changed=NVCC");
    watch(Path::new("src"))?;

    let out = PathBuf::from(env::var("OUT_DIR")?);
    let nvcc = env::var("NVCC").unwrap_or_else(|_| "nvcc".into());
    let output = Command::new(&nvcc)
        .args(["--fatbin", "--std=c++17", "--fmad=false", "--threads=0", "-lineinfo", "-Isrc", "-Isrc/cuda"])
        .args(["--ptxas-options=--warn-on-spills", "src/cuda/kernels.cu", "-o"])
        .arg(out.join("kernels.fatbin"))
        .args(TARGETS.iter().flat_map(|target| ["-gencode", target]))
        .output()
        .map_err(|error| format!("cannot run {nvcc}: {error}; build under scripts/with-cuda, which installs it"))?;

    // Another toolkit may spill where the pinned one does not, which costs speed only. Tests make it an error.
    println!("cargo::rerun-if-env-changed=REKINDLE_DENY_NVCC_WARNINGS");
    let messages = String::from_utf8_lossy(&output.stderr);
    let failed =
        !output.status.success() || (!messages.is_empty() && env::var_os("REKINDLE_DENY_NVCC_WARNINGS").is_some());
    for line in messages.lines() {
        println!("cargo::warning={line}");
    }
    if failed { Err("nvcc did not compile the kernels cleanly".into()) } else { Ok(()) }
}

/// Names each CUDA source to cargo, since naming the folder would run nvcc again after any change to the Rust in it.
fn watch(folder: &Path) -> std::io::Result<()> {
    for entry in folder.read_dir()? {
        let path = entry?.path();
        if path.is_dir() {
            watch(&path)?;
        } else if path.extension().is_some_and(|extension| extension == "cu" || extension == "cuh") {
            println!("cargo::rerun-if-changed={}", path.display());
        }
    }
    Ok(())
}
