//! The objects of one resource that an earlier run of hipleak counted.

use crate::model::Site;

/// The kernel's counters begin again at zero, so these come on top.
#[derive(Clone, Default)]
pub struct Carried {
    pub objects: f64,
    pub bytes: f64,
    pub sites: Vec<Site>,
    /// When the sites' ages were taken, in Unix seconds.
    pub at: f64,
}

impl Carried {
    /// Mixes its sites with those of the objects made since, by their parts of what is outstanding.
    pub fn add_sites(&self, sites: &mut Vec<Site>, objects: f64, bytes: f64, at: f64) {
        let part = |own: f64, all: f64| (own / all.max(1.0)).clamp(0.0, 1.0);
        let (of_objects, of_bytes) = (part(self.objects, objects), part(self.bytes, bytes));
        let scale = |site: &mut Site, objects: f64, bytes: f64| {
            site.share *= objects;
            site.bytes_share = site.bytes_share.map(|share| share * bytes);
        };
        for site in &mut *sites {
            scale(site, 1.0 - of_objects, 1.0 - of_bytes);
        }
        for mut old in self.sites.iter().cloned() {
            scale(&mut old, of_objects, of_bytes);
            old.newest_age_seconds += (at - self.at).max(0.0);
            match sites.iter_mut().find(|site| site.frames == old.frames) {
                Some(site) => {
                    site.share += old.share;
                    site.bytes_share = site
                        .bytes_share
                        .map(|share| share + old.bytes_share.unwrap_or(0.0));
                    site.samples += old.samples;
                }
                None => sites.push(old),
            }
        }
        sites.sort_by(|a, b| b.share.total_cmp(&a.share));
    }
}
