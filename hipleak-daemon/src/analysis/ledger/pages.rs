//! Sampled pages. No call releases a page, so each is looked for until it is gone.

use hipleak_common::{Object, PAGE, PAGE_RESOURCE, Sample};

use super::reservoir::{Entry, Reservoir};
use super::{Ledger, seconds, summary};
use crate::model::Site;

/// A page counts once it has stayed for half as long as sampling has gone on, or this many seconds.
const LONGEST_REQUEST: f64 = 300.0;

/// A sampled page to look for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Page {
    pub address: u64,
    /// The physical frame that it was first found in. In any other it is a new page.
    pub frame: Option<u64>,
    at: u64,
}

/// What became of a page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Residence {
    /// It is resident at the first look, as part of a page of so many bytes.
    Found {
        frame: u64,
        bytes: u64,
    },
    Stays,
    Gone,
}

impl<S> Ledger<S> {
    pub(crate) fn pages(&self, serial: u32) -> Vec<Page> {
        let entries = self
            .page_reservoir(serial)
            .into_iter()
            .flat_map(|pages| &pages.entries);
        let page =
            |(&address, &Entry { frame, at, .. }): (&u64, &Entry<S>)| Page { address, frame, at };
        entries.map(page).collect()
    }

    pub(crate) fn found(&mut self, serial: u32, page: Page, residence: Residence) {
        let object = Object {
            handle: page.address,
            serial,
            resource: PAGE_RESOURCE,
            epoch: 0,
        };
        // A fault anywhere in a huge page brings all of it in, and has a sample of its own.
        let is_counted = |bytes: u64| {
            let mut others = self
                .page_reservoir(serial)
                .into_iter()
                .flat_map(|pages| pages.entries.keys());
            bytes > PAGE
                && others
                    .any(|&other| other != page.address && other / bytes == page.address / bytes)
        };
        let is_counted = matches!(residence, Residence::Found { bytes, .. } if is_counted(bytes));
        match (
            self.entry(object).filter(|entry| entry.at == page.at),
            residence,
        ) {
            (Some(entry), Residence::Found { frame, bytes }) if entry.size == 0 => {
                (entry.frame, entry.size) = (Some(frame), bytes);
            }
            (Some(entry), Residence::Found { frame, .. }) if !is_counted => {
                entry.frame = Some(frame);
            }
            (Some(_), Residence::Found { .. } | Residence::Gone) => self.released(object),
            _ => {}
        }
    }

    /// The sites of the pages that have outlived any one request, after sampling for `duration`
    /// seconds. With them, the bytes of those pages and of all that are resident.
    pub(crate) fn page_sites(&self, serial: u32, duration: f64, now: f64) -> (Vec<Site>, f64, f64) {
        let entries = self
            .page_reservoir(serial)
            .into_iter()
            .flat_map(|pages| pages.entries.values());
        let resident: Vec<_> = entries.filter(|entry| entry.frame.is_some()).collect();
        let is_kept =
            |entry: &Entry<S>| now - seconds(entry.at) >= (duration / 2.0).min(LONGEST_REQUEST);
        let kept = resident
            .iter()
            .filter(|entry| is_kept(entry))
            .map(|entry| entry.bytes())
            .sum();
        let all = resident.iter().map(|entry| entry.bytes()).sum();
        let amounts = |entry: &Entry<S>| is_kept(entry).then(|| (entry.bytes(), entry.bytes()));
        (
            summary::sites(resident.iter().copied(), amounts, now),
            kept,
            all,
        )
    }

    /// Follows `mremap`, and forgets the pages that a new mapping has taken the place of.
    pub(super) fn move_pages(
        &mut self,
        Sample {
            object,
            size,
            at: to,
            ..
        }: Sample,
    ) {
        let Some(pages) = self.reservoirs.get_mut(&(object.serial, PAGE_RESOURCE)) else {
            return;
        };
        let range = object.handle..object.handle.saturating_add(size);
        let left: Vec<_> = pages
            .entries
            .extract_if(|address, _| range.contains(address))
            .collect();
        // An answer that is still on its way would not find the page.
        let moved = left
            .into_iter()
            .filter(|(_, entry)| to != 0 && !entry.is_pending());
        (pages.entries)
            .extend(moved.map(|(address, entry)| (to.wrapping_add(address - range.start), entry)));
    }

    fn page_reservoir(&self, serial: u32) -> Option<&Reservoir<S>> {
        self.reservoirs.get(&(serial, PAGE_RESOURCE))
    }
}
