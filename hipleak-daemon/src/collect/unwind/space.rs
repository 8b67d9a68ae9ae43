//! Which file is where in one process.

use std::{
    fs::File,
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use super::location::{Function, Location};
use super::{Locations, debug_file};
use crate::analysis::caller;
use crate::catalog::Runtime;
use crate::collect::elf::{file::Elf, file_name};
use crate::collect::procfs::{Host, Mapping, ProcessDir};
use crate::model::Frame;
use crate::text;

/// A library can be unloaded, and another one loaded in its place.
const TRUST_MAPPINGS: Duration = Duration::from_secs(10);
const MAX_STRAYS: usize = 16;

/// Tells files apart, even when a rebuilt program gets its predecessor's inode.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct FileId {
    device: u64,
    inode: u64,
    size: i64,
    changed: (i64, u64),
}

pub struct Space {
    host: Host,
    pid: u32,
    started: u64,
    read_at: Instant,
    modules: Vec<Module>,
    /// Addresses in no file, such as generated code. Each may cause one more look at the mappings.
    strays: Vec<u64>,
}

struct Module {
    mapping: Mapping,
    runtime: Option<Runtime>,
    /// Known once the file has been opened.
    identity: Option<(FileId, Option<String>)>,
}

impl Space {
    pub fn read(host: &Host, pid: u32) -> Option<Self> {
        let process = host.process(pid).ok()?;
        Some(Self {
            host: host.clone(),
            pid,
            started: process.stat().start_ticks,
            read_at: Instant::now(),
            modules: modules_of(&process)?,
            strays: Vec::new(),
        })
    }

    /// About what it holds on the heap.
    pub fn bytes(&self) -> usize {
        let paths = self.modules.iter().map(|m| m.mapping.path.capacity());
        self.modules.capacity() * size_of::<Module>() + paths.sum::<usize>()
    }

    pub fn refresh_if_old(&mut self) {
        if self.read_at.elapsed() > TRUST_MAPPINGS {
            self.read_at = Instant::now();
            self.strays.clear();
            self.refresh();
        }
    }

    /// If the process is gone, its last mappings are still the best that there are.
    fn refresh(&mut self) {
        if let Some(modules) = self.process().as_ref().and_then(modules_of) {
            self.modules = modules;
        }
    }

    fn process(&self) -> Option<ProcessDir> {
        let process = self.host.process(self.pid).ok()?;
        (process.stat().start_ticks == self.started).then_some(process)
    }

    /// The frames for an address in a `call`, innermost first, and what its file says of it. `None`
    /// if that would take the process, and it is gone.
    pub fn locate(
        &mut self,
        address: u64,
        locations: &mut Locations,
    ) -> Option<(Vec<Frame>, Arc<Location>)> {
        let Some(index) = self.module_at(address) else {
            let module = "[unknown]".to_owned();
            return Some((
                vec![Frame {
                    module,
                    ..Frame::default()
                }],
                Arc::default(),
            ));
        };
        let location = match self.location(index, address, locations) {
            Ok(location) => location,
            Err(_) => self.process().map(|_| Arc::default())?,
        };
        let frame = |function: &Function| Frame {
            function: function.name.clone(),
            file: function.file.clone(),
            line: function.line,
            offset: location.address,
            ..self.modules[index].frame()
        };
        let frames = location
            .inlined
            .iter()
            .chain([&location.function])
            .map(frame);
        Some((frames.collect(), location))
    }

    /// The frame for an entry point of `runtime` that is no longer on the stack. Where the process
    /// maps several copies, only the frame `below` can tell which one it is in.
    pub fn entry_point(&mut self, name: &str, runtime: Runtime, below: Option<&Frame>) -> Frame {
        let mut copies =
            (0..self.modules.len()).filter(|&i| self.modules[i].runtime == Some(runtime));
        let below = below.filter(|frame| Runtime::of_library(&frame.module) == Some(runtime));
        let module = match (below, copies.next(), copies.next()) {
            (Some(below), ..) => below.clone(),
            (None, Some(only), None) => {
                // A file that cannot be opened still has its name.
                let _ = self.identify(only);
                self.modules[only].frame()
            }
            _ => Frame {
                module: format!("{}.so", runtime.library_stem()),
                ..Frame::default()
            },
        };
        Frame {
            function: Some(name.to_owned()),
            offset: None,
            file: None,
            line: None,
            ..module
        }
    }

    fn module_at(&mut self, address: u64) -> Option<usize> {
        let find = |modules: &[Module]| {
            let index = modules.partition_point(|module| module.mapping.end <= address);
            (modules.get(index)?.mapping.start <= address).then_some(index)
        };
        if let Some(index) = find(&self.modules) {
            return Some(index);
        }
        if self.strays.len() >= MAX_STRAYS || self.strays.contains(&address) {
            return None;
        }
        self.strays.push(address);
        self.refresh();
        find(&self.modules)
    }

    fn location(
        &mut self,
        index: usize,
        address: u64,
        locations: &mut Locations,
    ) -> io::Result<Arc<Location>> {
        let id = self.identify(index)?;
        let mapping = &self.modules[index].mapping;
        let offset = (address - mapping.start).wrapping_add(mapping.offset);
        let location = if let Some(location) = locations.take(&(id, offset)) {
            location
        } else {
            let file = self.open(index)?;
            // Other processes will trust the result, so it must come from the file that `id` names.
            if FileId::of(&file)? != id {
                self.modules[index].identity = None;
                return Err(io::Error::other("the file has changed"));
            }
            let debug_file = |elf: &Elf| {
                let (process, path) = (self.process()?, &self.modules[index].mapping.path);
                debug_file::find(elf, path, |path| self.host.files_at(&process, path))
            };
            // Nobody needs the interpreter's own lines, and they are slow to find.
            let is_plumbing = caller::is_plumbing(&file_name(&self.modules[index].mapping.path));
            let debug_file = (!is_plumbing).then_some(debug_file);
            Arc::new(Location::read(&file, offset, debug_file).unwrap_or_default())
        };
        locations.put((id, offset), Arc::clone(&location), location.bytes());
        Ok(location)
    }

    fn identify(&mut self, index: usize) -> io::Result<FileId> {
        if let Some((id, _)) = self.modules[index].identity {
            return Ok(id);
        }
        let file = self.open(index)?;
        let id = FileId::of(&file)?;
        let build_id = Elf::parse(&file).ok().and_then(|elf| elf.build_id());
        self.modules[index].identity = Some((id, build_id));
        Ok(id)
    }

    fn open(&self, index: usize) -> io::Result<File> {
        let process = self.process().ok_or(io::ErrorKind::NotFound)?;
        process.open_mapped(&self.modules[index].mapping)
    }
}

/// `None` also for a process that is ending, which maps nothing.
fn modules_of(process: &ProcessDir) -> Option<Vec<Module>> {
    let mappings = process.executable_mappings().ok()?;
    let modules = mappings.into_iter().map(|mapping| Module {
        runtime: Runtime::of_library(&file_name(&mapping.path)),
        mapping,
        identity: None,
    });
    Some(modules.collect()).filter(|modules: &Vec<_>| !modules.is_empty())
}

impl Module {
    fn frame(&self) -> Frame {
        let name = self.mapping.path.file_name().unwrap_or_default();
        Frame {
            module: text::printable(name.as_encoded_bytes()),
            build_id: self.identity.as_ref().and_then(|(_, id)| id.clone()),
            ..Frame::default()
        }
    }
}

impl FileId {
    fn of(file: &File) -> io::Result<Self> {
        // Not `metadata`: some FUSE file systems never answer its `statx`.
        let stat = rustix::fs::fstat(file)?;
        Ok(Self {
            device: stat.st_dev,
            inode: stat.st_ino,
            size: stat.st_size,
            changed: (stat.st_ctime, stat.st_ctime_nsec),
        })
    }
}
