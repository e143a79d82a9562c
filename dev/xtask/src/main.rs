//! The project's own chores: `cargo xtask`.

mod api;
mod bench;
mod command;
mod fuzz;
mod install;
mod interop;
mod lint;
mod on_exit;
mod package;
mod scratch;
mod stores;
mod test;

use std::process::ExitCode;

use anyhow::Result;

const USAGE: &str = "\
Usage: cargo xtask COMMAND

  test [-- ARGS]  install the servers and run every test; ARGS go to the test programs
  faults [ARGS]   install the servers and make the long fault runs; --help lists the ARGS
  interop [-- ARGS]
                  build other libraries' lock clients and our release, and test that they share
                  locks with ours
  bench [ARGS]    measure fencelock beside other lock clients; --help lists the ARGS
  fuzz SECONDS [PARSER...]
                  run each parser under cargo-fuzz for so long
  model           check the record engine in its large model
  lint            rustfmt, clippy and rustdoc, with warnings denied
  api [--update]  compare the public API with its listings in api/, or rewrite them
  package         build and run a program from the packages and from a git URL, and install the command
  prepare         only install the servers and build those clients
  env             install the servers and print the variables that let `cargo test` start them,
                  for: eval \"$(cargo xtask env)\"";

fn main() -> ExitCode {
    run().unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

fn run() -> Result<ExitCode> {
    let args: Vec<String> = std::env::args_os()
        .skip(1)
        .map(|arg| arg.to_string_lossy().into_owned())
        .collect();
    let args: Vec<&str> = args.iter().map(String::as_str).collect();
    match args.as_slice() {
        ["test"] => return test::run(&[]),
        ["test", "--", rest @ ..] => return test::run(rest),
        ["faults", rest @ ..] => return test::faults(rest),
        ["interop"] => return interop::run(&[]),
        ["interop", "--", rest @ ..] => return interop::run(rest),
        ["bench", rest @ ..] => return bench::run(rest),
        ["fuzz", seconds, names @ ..] => fuzz::run(seconds, names)?,
        ["model"] => test::model()?,
        ["prepare"] => install::servers()
            .and_then(|_| install::peers())
            .and_then(|_| install::release())
            .map(drop)?,
        ["lint"] => lint::run()?,
        ["api"] => api::run(false)?,
        ["api", "--update"] => api::run(true)?,
        ["package"] => package::run()?,
        ["env"] => test::print_environment()?,
        ["help" | "--help" | "-h"] => println!("{USAGE}"),
        other => {
            if !other.is_empty() {
                eprintln!("error: unknown command {:?}\n", other.join(" "));
            }
            eprintln!("{USAGE}");
            return Ok(ExitCode::from(2));
        }
    }
    Ok(ExitCode::SUCCESS)
}
