//! One binary, three programs: the tracer, the kubectl plug-in, and what the plug-in runs on a node.

use std::env;
use std::path::Path;
use std::process::ExitCode;

use dnsdrop::{cli, kubectl};

fn main() -> ExitCode {
    let mut args = env::args_os();
    let (program, command) = (args.next().unwrap_or_default(), args.next());
    let name = Path::new(&program).file_name().unwrap_or_default();
    let is_plug_in = name.to_string_lossy().starts_with(kubectl::NAME);
    match command.as_ref().and_then(|command| command.to_str()) {
        // A laptop with only the plug-in must be able to open what it wrote.
        Some("read" | "report" | "explain") => cli::main(),
        _ if is_plug_in => kubectl::main(),
        #[cfg(target_os = "linux")]
        Some(kubectl::protocol::AGENT) => kubectl::agent::main(args.collect()),
        _ => cli::main(),
    }
}
