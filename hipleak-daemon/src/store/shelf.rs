//! The one writer of a state folder. It keeps the folder within its bounds.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::Path;

use super::file::{self, Unusable};
use super::folder::{Folder, Lock};
use super::names;
use super::trouble::{Kind, Trouble};
use crate::model::Process;

pub const MOST_REPORTS: usize = 256;
pub const MOST_REPORT_BYTES: u64 = 32 << 20;

/// Writes a file's content.
pub type Fill = Box<dyn FnOnce(&File) -> io::Result<()> + Send>;

/// What is to become of one file.
pub enum Change {
    /// A report, with its [`worth`].
    Report(f64, Fill),
    History(Fill),
    Remove,
}

/// Which reports stay longest: the newest, and a leak or a death counts as a month newer.
pub fn worth(process: &Process) -> f64 {
    let grave = process.is_grave();
    process.observed_at + f64::from(grave) * 30.0 * 86_400.0
}

struct Kept {
    worth: f64,
    size: u64,
}

pub struct Shelf {
    folder: Folder,
    reports: BTreeMap<String, Kept>,
    /// Files that a newer hipleak wrote. They are never changed.
    newer: Vec<String>,
    _lock: Lock,
}

impl Shelf {
    /// Takes the folder's lock, and surveys what is there.
    pub fn claim(path: &Path, group: Option<u32>, trouble: &Trouble) -> io::Result<Self> {
        let (folder, lock) = Folder::claim(path, group, names::STORE_LOCK)?;
        let mut shelf = Self {
            _lock: lock,
            folder,
            reports: BTreeMap::new(),
            newer: Vec::new(),
        };
        shelf.folder.remove(names::UNFINISHED)?;
        for name in shelf.folder.names()? {
            let Err(problem) = shelf.survey(&name) else {
                continue;
            };
            let file = path.join(&name);
            trouble.report(Kind::Reading, format_args!("{} {problem}", file.display()));
            match problem {
                Unusable::Newer(_) => shelf.newer.push(name),
                Unusable::Damaged(_) => shelf.folder.rename(&name, names::DAMAGED)?,
                Unusable::Unreadable(_) => {}
            }
        }
        Ok(shelf)
    }

    fn survey(&mut self, name: &str) -> Result<(), Unusable> {
        if name == names::HISTORY {
            file::check(&self.folder, name)?;
        } else if names::pid_of_report(name).is_some() {
            let worth = worth(&file::read(&self.folder, name)?);
            let file = self.folder.read(name)?;
            let size = file.metadata()?.len();
            self.reports.insert(name.to_owned(), Kept { worth, size });
            self.folder.guard_again(&file)?;
        }
        Ok(())
    }

    pub fn apply(&mut self, name: &str, change: Change) -> io::Result<()> {
        if self.newer.iter().any(|newer| newer == name)
            && let Err(problem @ Unusable::Newer(_)) = file::check(&self.folder, name)
        {
            return Err(io::Error::new(
                ErrorKind::InvalidData,
                format!("it {problem}"),
            ));
        }
        match change {
            Change::Report(worth, fill) => {
                let size = self.folder.replace(name, fill)?;
                self.reports.insert(name.to_owned(), Kept { worth, size });
                self.trim()
            }
            Change::History(fill) => self.folder.replace(name, fill).map(drop),
            Change::Remove => self.remove(name),
        }
    }

    fn remove(&mut self, name: &str) -> io::Result<()> {
        self.folder.remove(name)?;
        self.reports.remove(name);
        Ok(())
    }

    fn trim(&mut self) -> io::Result<()> {
        while (self.reports.len() > MOST_REPORTS
            || self.reports.values().map(|kept| kept.size).sum::<u64>() > MOST_REPORT_BYTES)
            && let Some((least, _)) =
                (self.reports.iter()).min_by(|a, b| a.1.worth.total_cmp(&b.1.worth))
        {
            self.remove(&least.clone())?;
        }
        Ok(())
    }
}
