//! Keeps labels and samples in a temporary file, so that no input can fill the memory.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::rc::Rc;

use serde::{Serialize, Serializer};
use tempfile::SpooledTempFile;

/// Less than this never reaches the disk.
const IN_MEMORY: usize = 8 << 20;

pub type Labels = BTreeMap<String, String>;

#[derive(Clone, Debug)]
pub struct Spool(Rc<RefCell<SpooledTempFile>>);

/// Some bytes in a spool.
#[derive(Clone, Debug)]
pub struct Spooled {
    spool: Spool,
    at: u64,
    length: usize,
}

/// Labels in a spool.
#[derive(Clone, Debug)]
pub struct StoredLabels(Spooled);

impl Spool {
    pub fn new() -> Self {
        Self(Rc::new(SpooledTempFile::new(IN_MEMORY).into()))
    }

    pub fn put(&self, bytes: &[u8]) -> io::Result<Spooled> {
        let mut file = self.0.borrow_mut();
        let at = file.seek(SeekFrom::End(0))?;
        file.write_all(bytes).map_err(|error| {
            io::Error::other(format!(
                "cannot write a temporary file ({error}); set TMPDIR"
            ))
        })?;
        let (spool, length) = (self.clone(), bytes.len());
        Ok(Spooled { spool, at, length })
    }

    pub fn put_labels(&self, labels: &Labels) -> io::Result<StoredLabels> {
        self.put(&serde_json::to_vec(labels)?).map(StoredLabels)
    }
}

impl Spooled {
    pub fn get(&self) -> io::Result<Vec<u8>> {
        let (mut file, mut bytes) = (self.spool.0.borrow_mut(), vec![0; self.length]);
        file.seek(SeekFrom::Start(self.at))?;
        file.read_exact(&mut bytes)?;
        Ok(bytes)
    }
}

impl StoredLabels {
    pub fn get(&self) -> io::Result<Labels> {
        Ok(serde_json::from_slice(&self.0.get()?)?)
    }
}

impl Serialize for StoredLabels {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.get()
            .map_err(serde::ser::Error::custom)?
            .serialize(serializer)
    }
}
