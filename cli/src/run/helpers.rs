//! The two helper processes of `run`, which are this program under a private first argument.
//!
//! The *gate* becomes the job. It first stops itself, so that the job's process group exists, and
//! has its keeper and its terminal, before any of the job's code runs.
//!
//! The *keeper* reads a pipe whose other end only `run` has. If that closes, `run` has died, and
//! the keeper kills the job's group. It inherits `run`'s blocked signals, and has a group of its
//! own, so that what was aimed at `run` misses it.

use std::ffi::OsString;
use std::io;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};

use rustix::process::{self, Pid, Signal};

use super::signals;
use crate::failure::{Exit, Failure};

const GATE: &str = "--internal-gate";
const KEEPER: &str = "--internal-keeper";

pub(super) fn gate(job: &[OsString]) -> io::Result<Command> {
    let mut gate = helper(GATE, process::getpid())?;
    gate.args(job);
    Ok(gate)
}

pub(super) fn keeper(group: Pid) -> io::Result<Command> {
    let mut keeper = helper(KEEPER, group)?;
    keeper.stdin(Stdio::piped());
    keeper.stdout(Stdio::null()).stderr(Stdio::null());
    Ok(keeper)
}

fn helper(role: &str, pid: Pid) -> io::Result<Command> {
    // This link still works if the program was replaced during a long wait.
    let link = Path::new("/proc/self/exe");
    let program = if cfg!(target_os = "linux") && link.exists() {
        PathBuf::from(link)
    } else {
        std::env::current_exe()?
    };
    let mut command = Command::new(program);
    command.arg0("fencelock").arg(role).arg(pid.to_string());
    command.process_group(0);
    Ok(command)
}

/// Plays a helper's part, if the arguments ask for one.
pub(crate) fn play_if_asked() -> Option<ExitCode> {
    let mut arguments = std::env::args_os().skip(1);
    let role = arguments.next()?;
    let pid: i32 = arguments.next()?.to_str()?.parse().ok()?;
    let pid = Pid::from_raw(pid.max(0))?;
    match role.to_str()? {
        GATE => Some(
            become_job(pid, arguments.next()?, arguments)
                .report()
                .into(),
        ),
        // To kill(2), group 1 means every process.
        KEEPER if !pid.is_init() => Some(keep(pid)),
        _ => None,
    }
}

fn become_job(
    parent: Pid,
    program: OsString,
    arguments: impl Iterator<Item = OsString>,
) -> Failure {
    // This still reaches the job's first process if the keeper is killed along with `run`.
    #[cfg(target_os = "linux")]
    let _ = process::set_parent_process_death_signal(Some(Signal::KILL));
    let parent_lives = || process::getppid() == Some(parent);
    if parent_lives() {
        let _ = process::kill_process(process::getpid(), Signal::STOP);
    }
    if !parent_lives() {
        return Failure::new(
            Exit::Lost,
            "the job was not started: its lock's holder died",
        );
    }
    signals::unblock();
    let error = Command::new(&program).args(arguments).exec();
    signals::block_broken_pipe();
    let exit = match error.kind() {
        io::ErrorKind::NotFound => Exit::NotFound,
        _ => Exit::CannotRun,
    };
    let program = crate::text::without_secrets(&program.to_string_lossy());
    Failure::new(exit, format!("cannot run {program}: {error}"))
}

fn keep(group: Pid) -> ExitCode {
    let _ = io::copy(&mut io::stdin(), &mut io::sink());
    let _ = process::kill_process_group(group, Signal::KILL);
    ExitCode::SUCCESS
}
