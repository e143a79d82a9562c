//! Clean-up that happens even if this process is killed.
//!
//! Each kind is a shell that blocks on a pipe from this process, and acts when the kernel closes
//! it. The parent-death signal is no substitute: it needs `unsafe`, exists only on Linux, and
//! fires when the spawning *thread* ends, which a pool's threads do at any time.
//!
//! `xtask` includes this file too, so it uses nothing but the standard library.

use std::io;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

/// A process group that is killed when this is dropped, or when this process ends.
pub(crate) struct KillOnExit(Child);

impl KillOnExit {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self(shell_awaiting_exit("kill -KILL 0").spawn()?))
    }

    /// Starts `command` as a member.
    pub(crate) fn spawn(&self, command: &mut Command) -> io::Result<Child> {
        let group = i32::try_from(self.0.id()).map_err(io::Error::other)?;
        command.process_group(group).stdin(Stdio::null()).spawn()
    }
}

impl Drop for KillOnExit {
    fn drop(&mut self) {
        // Waiting closes the pipe first.
        let _ = self.0.wait();
    }
}

/// Removes a folder if this process ends without having dropped it.
pub(crate) struct RemoveOnExit(Child);

impl RemoveOnExit {
    pub(crate) fn new(folder: &Path) -> io::Result<Self> {
        // The pause lets the groups that write to the folder die first. It may be a mount point.
        let mut shell = shell_awaiting_exit(r#"sleep 1; umount -l "$1"; rm -rf -- "$1""#);
        Ok(Self(shell.arg(folder).spawn()?))
    }
}

impl Drop for RemoveOnExit {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn shell_awaiting_exit(action: &str) -> Command {
    let mut shell = Command::new("/bin/sh");
    // An orphaned group with a frozen member is sent SIGHUP. A group of its own keeps the
    // terminal's Ctrl-C away.
    shell
        .arg("-c")
        .arg(format!("trap '' HUP INT TERM; read -r _; {action}"))
        .arg("fencelock-on-exit")
        .process_group(0)
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    shell
}
