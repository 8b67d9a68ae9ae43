//! A map that holds a bounded number of bytes.

use std::{collections::HashMap, hash::Hash, time::Instant};

/// Values are taken out for use and put back after it, with their size by then.
pub struct Cache<K, V> {
    entries: HashMap<K, Entry<V>>,
    bytes: usize,
    limit: usize,
}

struct Entry<V> {
    value: V,
    bytes: usize,
    used: Instant,
}

impl<K: Eq + Hash, V> Cache<K, V> {
    pub fn new(limit: usize) -> Self {
        Self {
            entries: HashMap::new(),
            bytes: 0,
            limit,
        }
    }

    pub fn take(&mut self, key: &K) -> Option<V> {
        let entry = self.entries.remove(key)?;
        self.bytes -= entry.bytes;
        Some(entry.value)
    }

    /// Adds a value that owns `bytes` on the heap, and makes room by dropping the older half.
    pub fn put(&mut self, key: K, value: V, bytes: usize) {
        // A hash table can be half empty.
        let bytes = bytes + 2 * size_of::<(K, Entry<V>)>();
        let used = Instant::now();
        self.take(&key);
        self.entries.insert(key, Entry { value, bytes, used });
        self.bytes += bytes;
        while self.bytes > self.limit {
            let mut times: Vec<_> = self.entries.values().map(|entry| entry.used).collect();
            let middle = (times.len() - 1) / 2;
            let median = *times.select_nth_unstable(middle).1;
            self.forget_before(median);
        }
    }

    /// Drops what was last used at or before `cutoff`.
    pub fn forget_before(&mut self, cutoff: Instant) {
        self.entries.retain(|_, entry| entry.used > cutoff);
        self.entries.shrink_to_fit();
        self.bytes = self.entries.values().map(|entry| entry.bytes).sum();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_stays_within_its_limit_and_keeps_what_is_in_use() {
        let mut cache = Cache::new(100_000);
        cache.put(0, "busy", 1000);
        for key in 1..1000 {
            cache.put(key, "idle", 1000);
            let busy = cache.take(&0).unwrap();
            cache.put(0, busy, 1000);
            assert!(cache.entries.len() <= 100);
        }
        cache.put(0, "too large", 200_000);
        assert_eq!((cache.bytes, cache.take(&0)), (0, None));
    }
}
