//! Prints a hash of what each kernel check computes on the CPU, so that two processors can be compared with `diff`.

use std::error::Error;

use rekindle_kernels::{Backend, BackendOptions, DeviceChoice, check};

fn main() -> Result<(), Box<dyn Error>> {
    let backend = Backend::new(&BackendOptions { device: DeviceChoice::Cpu, ..BackendOptions::default() })?;
    println!("{}", backend.describe());
    for check::Outcome { kernel, shape, passed, detail, digest } in check::run(&backend) {
        if !passed {
            return Err(format!("{kernel}; {shape}; {detail}").into());
        }
        println!("{digest:016x} {kernel}; {shape}");
    }
    Ok(())
}
