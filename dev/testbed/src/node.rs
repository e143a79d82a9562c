//! What all recipes share: one server process with its ports and folder.

use std::path::Path;
use std::process::Command;

use anyhow::Result;
use rustix::process::Signal;

use crate::folder::Folder;
use crate::port::Port;
use crate::process::Process;

/// How to run one server process.
pub(crate) struct Recipe {
    /// Run in the node's folder, at every start.
    pub(crate) command: Command,
    /// The port for clients.
    pub(crate) port: Port,
    /// Any other port that the command names.
    pub(crate) other_ports: Vec<Port>,
    /// Whether the server at this client port serves requests.
    pub(crate) ready: fn(u16) -> bool,
    pub(crate) extras: Extras,
}

/// What only some servers need.
#[derive(Default)]
pub(crate) struct Extras {
    /// What ends it for good, if after SIGKILL it would leave something outside its folder.
    pub(crate) stop_signal: Option<Signal>,
    /// It stands for a durable service and is not one, so it gets that signal in the place of a kill.
    pub(crate) saves_only_when_stopped: bool,
    /// Creates what the tests expect to find, after the first start.
    pub(crate) fill: Option<fn(u16) -> Result<()>>,
    /// Another server that it needs, and that is not killed with it.
    pub(crate) _companion: Option<Box<Node>>,
}

/// The order of the fields is the order of clean-up.
pub(crate) struct Node {
    process: Option<Process>,
    recipe: Recipe,
    folder: Folder,
}

impl Node {
    /// Starts what `prepare` sets up in a new folder, and waits until it is ready.
    pub(crate) fn start(prepare: impl Fn(&Path) -> Result<Recipe>) -> Result<Self> {
        Self::start_in(Folder::new, prepare)
    }

    pub(crate) fn start_in(
        new_folder: impl Fn() -> Result<Folder>,
        prepare: impl Fn(&Path) -> Result<Recipe>,
    ) -> Result<Self> {
        let mut retries = 0..3;
        loop {
            let folder = new_folder()?;
            let mut node = Self {
                process: None,
                recipe: prepare(folder.path())?,
                folder,
            };
            match node.restart() {
                Ok(()) => {
                    node.recipe
                        .extras
                        .fill
                        .map_or(Ok(()), |fill| fill(node.port()))?;
                    return Ok(node);
                }
                // A program that knows nothing of our reservations took a port first.
                Err(_) if node.lost_a_port() && retries.next().is_some() => {}
                Err(error) => return Err(error),
            }
        }
    }

    pub(crate) fn restart(&mut self) -> Result<()> {
        self.kill();
        let command = self.recipe.command.current_dir(self.folder.path());
        let mut process = Process::spawn(command, &self.folder.path().join("server.log"))?;
        process.wait_until(|| (self.recipe.ready)(self.port()))?;
        self.process = Some(process);
        Ok(())
    }

    /// Waits until it is ready, or has ended.
    pub(crate) fn has_ended(&mut self) -> bool {
        let port = self.port();
        let process = self.process.as_mut();
        process.is_none_or(|process| process.wait_until(|| (self.recipe.ready)(port)).is_err())
    }

    pub(crate) fn kill(&mut self) {
        if self.recipe.extras.saves_only_when_stopped {
            self.stop();
        }
        self.process = None;
    }

    pub(crate) fn stop(&mut self) {
        if let Some((process, signal)) = self.process.take().zip(self.recipe.extras.stop_signal) {
            process.stop(signal);
        }
    }

    pub(crate) fn process(&self) -> Option<&Process> {
        self.process.as_ref()
    }

    pub(crate) fn freeze(&self) {
        if let Some(process) = &self.process {
            process.freeze();
        }
    }

    pub(crate) fn thaw(&self) {
        if let Some(process) = &self.process {
            process.thaw();
        }
    }

    pub(crate) fn port(&self) -> u16 {
        self.recipe.port.number()
    }

    pub(crate) fn other_port(&self, index: usize) -> u16 {
        self.recipe.other_ports[index].number()
    }

    pub(crate) fn folder(&self) -> &Path {
        self.folder.path()
    }

    fn lost_a_port(&self) -> bool {
        self.recipe.port.is_taken() || self.recipe.other_ports.iter().any(Port::is_taken)
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.stop();
    }
}
