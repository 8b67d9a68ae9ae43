//! Basic authentication against bcrypt hashes.

use std::collections::{BTreeMap, VecDeque};
use std::ops::RangeInclusive;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{anyhow, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hyper::header::HeaderValue;
use ring::hmac;

use crate::text::printable;

/// Each step doubles the time of a check. Far past this, one would outlast a scrape.
const COSTS: RangeInclusive<u32> = 4..=15;
/// How many right attempts are remembered, and how many wrong ones.
const REMEMBERED: usize = 128;

/// User names and their hashes. With none, no password is asked for.
#[derive(Debug, Default)]
pub struct Users(BTreeMap<String, String>);

impl Users {
    pub fn new(users: BTreeMap<String, String>) -> anyhow::Result<Self> {
        const FIX: &str = "Make one with `htpasswd -nBC 10 USER`";
        for (name, hash) in &users {
            let name = printable(name);
            ensure!(
                !name.contains(':'),
                "a user name cannot hold a colon. Write each user as `NAME: HASH`"
            );
            let parts: bcrypt::HashParts = hash
                .parse()
                .map_err(|_| anyhow!("the value for `{name}` is not a bcrypt hash. {FIX}"))?;
            let cost = parts.get_cost();
            ensure!(
                COSTS.contains(&cost),
                "the hash for `{name}` has cost {cost}, outside {} to {}. {FIX}",
                COSTS.start(),
                COSTS.end()
            );
        }
        Ok(Self(users))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The hash to check a password against, and whether the user exists.
    ///
    /// A stranger borrows some user's hash, always the same one, so that the time of a refusal
    /// says nothing about the name even where costs differ.
    fn hash_for(&self, name: &[u8]) -> Option<(&str, bool)> {
        let secret = self.0.values().next()?;
        let draw = usize::from(digest(secret, name)[0]) % self.0.len();
        let borrowed = self.0.values().nth(draw)?;
        let own = str::from_utf8(name).ok().and_then(|name| self.0.get(name));
        Some((own.unwrap_or(borrowed), own.is_some()))
    }
}

/// Checks passwords one at a time, off the runtime's thread, and remembers the results.
#[derive(Default)]
pub struct Checker {
    turn: Arc<tokio::sync::Mutex<()>>,
    memory: Arc<Memory>,
}

impl Checker {
    /// Whether a request with this `Authorization` header may pass.
    pub async fn allows(&self, users: &Users, header: Option<&HeaderValue>) -> bool {
        users.is_empty() || self.check(users, header).await == Some(true)
    }

    async fn check(&self, users: &Users, header: Option<&HeaderValue>) -> Option<bool> {
        let (scheme, encoded) = header?.to_str().ok()?.split_once(' ')?;
        scheme.eq_ignore_ascii_case("basic").then_some(())?;
        let pair = BASE64_STANDARD.decode(encoded.trim()).ok()?;
        let colon = pair.iter().position(|&byte| byte == b':')?;
        let (hash, exists) = users.hash_for(&pair[..colon])?;

        // The hash is part of the key, so a changed password is checked afresh.
        let attempt = (digest(hash, &pair), exists);
        if let Some(right) = self.memory.recall(&attempt) {
            return Some(right);
        }
        let turn = Arc::clone(&self.turn).lock_owned().await;
        let (memory, hash) = (Arc::clone(&self.memory), hash.to_owned());
        let check = tokio::task::spawn_blocking(move || {
            // The turn lasts until the work is done, even if the client is gone by then.
            let _turn = turn;
            memory.recall(&attempt).unwrap_or_else(|| {
                let right = bcrypt::verify(&pair[colon + 1..], &hash).unwrap_or(false) && exists;
                memory.note(attempt, right);
                right
            })
        });
        check.await.ok()
    }
}

/// A digest of a name and password, and whether the user existed.
type Attempt = ([u8; 32], bool);

/// Wrong attempts, then right ones: apart, so that guessing cannot push out a scraper's password.
#[derive(Default)]
struct Memory(Mutex<[VecDeque<Attempt>; 2]>);

impl Memory {
    fn lists(&self) -> MutexGuard<'_, [VecDeque<Attempt>; 2]> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn recall(&self, attempt: &Attempt) -> Option<bool> {
        let lists = self.lists();
        [true, false]
            .into_iter()
            .find(|&right| lists[usize::from(right)].contains(attempt))
    }

    fn note(&self, attempt: Attempt, right: bool) {
        let list = &mut self.lists()[usize::from(right)];
        list.push_front(attempt);
        list.truncate(REMEMBERED);
    }
}

/// Keyed by a salted hash that clients never see, so comparing digests tells them nothing.
fn digest(secret: &str, message: &[u8]) -> [u8; 32] {
    let key = hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes());
    let mut digest = [0; 32];
    digest.copy_from_slice(hmac::sign(&key, message).as_ref());
    digest
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn strangers_cost_what_users_cost() {
        let hash = |cost| {
            bcrypt::hash_with_salt("x", cost, [7; 16])
                .unwrap()
                .to_string()
        };
        let users = Users::new([("a".into(), hash(4)), ("b".into(), hash(5))].into()).unwrap();
        let borrowed: BTreeSet<_> = (0..32)
            .map(|name| users.hash_for(&[name]).unwrap())
            .collect();
        assert_eq!(borrowed, [(&*hash(4), false), (&*hash(5), false)].into());
        assert_eq!(users.hash_for(b"b"), Some((&*hash(5), true)));
    }

    #[test]
    fn guesses_are_forgotten_and_never_push_out_a_right_password() {
        let memory = Memory::default();
        let attempt = |n: usize| (digest("secret", &n.to_le_bytes()), true);
        for n in 0..=2 * REMEMBERED {
            memory.note(attempt(n), n == 0);
        }
        let recalled = [0, 1, 2 * REMEMBERED].map(|n| memory.recall(&attempt(n)));
        assert_eq!(recalled, [Some(true), None, Some(false)]);
    }
}
