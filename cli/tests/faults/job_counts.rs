//! How much of each common job a run has done.

use std::fmt;

use fencelock_conformance::history::Style;

#[derive(Clone, Copy, Default)]
pub(crate) struct JobCounts {
    pub(crate) slots: usize,
    pub(crate) resumes: usize,
    terms: usize,
    commands: usize,
    /// By `fencelock run`, for a lock that was lost.
    pub(crate) commands_stopped: usize,
    transactions: usize,
    pub(crate) fences_refused: usize,
}

impl JobCounts {
    pub(crate) fn count_write(&mut self, style: Style) {
        match style {
            Style::Lead => self.terms += 1,
            Style::Command => self.commands += 1,
            Style::Fenced => self.transactions += 1,
            _ => {}
        }
    }

    /// The fewest of any job that a store with these guarantees can do.
    pub(crate) fn fewest(&self, guarantees: &fencelock::Guarantees) -> usize {
        let resumes = guarantees.detaches.then_some(self.resumes);
        let transactions = guarantees.fences_transactions.then_some(self.transactions);
        let always = self.slots.min(self.terms).min(self.commands);
        resumes
            .into_iter()
            .chain(transactions)
            .fold(always, usize::min)
    }
}

impl fmt::Display for JobCounts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} slots done, {} tickets resumed, {} terms of `lead`, {} commands run and {} stopped, \
             {} transactions fenced and {} refused",
            self.slots,
            self.resumes,
            self.terms,
            self.commands,
            self.commands_stopped,
            self.transactions,
            self.fences_refused,
        )
    }
}
