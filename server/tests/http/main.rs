//! The API over real HTTP, on a server in this process with the `dummy:tiny` model.

mod access;
mod chat;
mod completions;
mod connections;
mod errors;
mod fuzz;
mod harness;
mod limits;
mod memory;
mod stopping;
mod structured;
mod templates;
