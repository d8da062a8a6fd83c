//! How much memory and work one service's tags may take, over all its instances.
//!
//! Tags are read oldest instance first, and each costly thing is charged as it is made. What several
//! instances declare alike is charged and built once. The outcome depends on the tags and their
//! order alone, so every replica refuses the same things.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, Hash, RandomState};

use super::traefik::CompiledMiddleware;
use crate::Pattern;
use crate::filter::{MIN_PATTERN_SIZE, SizedPattern};

const PATTERN_BYTES: usize = 2 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Resource {
    Routes,
    /// Refused routes that are kept since they have a guard.
    ShutRoutes,
    PatternBytes,
    Middlewares,
    /// The tags of a middleware or of another service's router, each time that they are used.
    ExpandedBytes,
    RateLimits,
    Users,
    Files,
}

impl Resource {
    const COUNT: usize = Self::Files as usize + 1;

    fn limit(self) -> usize {
        match self {
            Self::Routes | Self::ShutRoutes => 2048,
            Self::PatternBytes => PATTERN_BYTES,
            Self::Middlewares => 1024,
            Self::ExpandedBytes => 16 << 20,
            Self::RateLimits => 512,
            Self::Users => 50_000,
            Self::Files => 16,
        }
    }

    fn refusal(self) -> String {
        let limit = self.limit();
        let what = match self {
            Self::Routes => format!("{limit} routes"),
            Self::ShutRoutes => format!("{limit} shut routes"),
            Self::PatternBytes => format!(
                "{} regular expressions and globs, of {} MiB in all once compiled",
                limit / MIN_PATTERN_SIZE,
                limit >> 20
            ),
            Self::Middlewares => format!("{limit} middlewares"),
            Self::ExpandedBytes => format!(
                "{} MiB of middlewares, counting each use by a router or a chain",
                limit >> 20
            ),
            Self::RateLimits => format!("{limit} rate limits"),
            Self::Users => format!("{limit} users"),
            Self::Files => format!("{limit} files"),
        };
        format!("the service is over its budget of at most {what}")
    }
}

/// Identifies a thing within one service. It is a keyed hash of what the thing is made from.
pub(crate) type Key = u64;

#[derive(Debug, Clone, Copy, Hash)]
struct Charge {
    resource: Resource,
    /// `None` for work, which is charged each time that it is done.
    key: Option<Key>,
    amount: usize,
}

/// What reading one instance's tags took from its service's budget.
#[derive(Debug, Clone, Default)]
pub struct Receipt {
    charges: Vec<Charge>,
    /// If something was refused: the digest of the ledger before the reading.
    refused_after: Option<u64>,
}

impl Receipt {
    /// Whether the budget had no room for something.
    pub fn has_refusal(&self) -> bool {
        self.refused_after.is_some()
    }
}

#[derive(Debug, Default)]
struct Ledger {
    used: [usize; Resource::COUNT],
    paid: HashSet<Key>,
    /// Of all charges so far, in their order.
    digest: u64,
    /// The charges of the reading in progress.
    journal: Vec<Charge>,
    refusals: usize,
}

/// One service's budget, with the expressions and middlewares that it has paid for.
///
/// For each instance in turn, call [`renew`](Self::renew) if its tags were read before, and else
/// [`InstanceTags::read_within`](crate::InstanceTags::read_within). Then call [`finish`](Self::finish).
#[derive(Debug, Default)]
pub struct TagBudget {
    hasher: RandomState,
    ledger: RefCell<Ledger>,
    patterns: RefCell<HashMap<Key, SizedPattern>>,
    middlewares: RefCell<HashMap<Key, (CompiledMiddleware, Receipt)>>,
}

impl TagBudget {
    /// Charges an earlier reading again. False if the tags must be read anew, since they would now
    /// come out differently.
    pub fn renew(&self, receipt: &Receipt) -> bool {
        let is_valid = match receipt.refused_after {
            Some(digest) => digest == self.ledger.borrow().digest,
            None => self.has_room_for(&receipt.charges),
        };
        if is_valid {
            receipt.charges.iter().for_each(|charge| self.pay(*charge));
        }
        is_valid
    }

    /// Frees what no instance has asked for, and makes the whole budget available again.
    pub fn finish(&mut self) {
        let paid = self.ledger.take().paid;
        self.patterns.get_mut().retain(|key, _| paid.contains(key));
        let middlewares = self.middlewares.get_mut();
        middlewares.retain(|key, _| paid.contains(key));
    }

    pub(crate) fn key(&self, of: impl Hash) -> Key {
        self.hasher.hash_one(of)
    }

    pub(crate) fn used(&self, resource: Resource) -> usize {
        self.ledger.borrow().used[resource as usize]
    }

    /// Charges `amount` for a thing, unless that has been paid for already.
    pub(crate) fn charge(
        &self,
        resource: Resource,
        thing: impl Hash,
        amount: usize,
    ) -> Result<(), String> {
        self.try_pay(Charge {
            resource,
            key: Some(self.key((resource, thing))),
            amount,
        })
    }

    pub(crate) fn charge_work(&self, resource: Resource, amount: usize) -> Result<(), String> {
        self.try_pay(Charge {
            resource,
            key: None,
            amount,
        })
    }

    /// Notes what `read` is charged.
    pub(crate) fn record<T>(&self, read: impl FnOnce() -> T) -> (T, Receipt) {
        let before = self.ledger.borrow();
        let (start, refusals, digest) = (before.journal.len(), before.refusals, before.digest);
        drop(before);
        let value = read();
        let after = self.ledger.borrow();
        let receipt = Receipt {
            charges: after.journal[start..].to_vec(),
            refused_after: (after.refusals > refusals).then_some(digest),
        };
        (value, receipt)
    }

    /// For the expressions of one rule, route or middleware, which `owner` tells from all others.
    pub(crate) fn patterns_of(&self, owner: impl Hash) -> PatternCompiler<'_> {
        PatternCompiler {
            budget: self,
            owner: self.key(owner),
            compiled: Cell::new(0),
        }
    }

    /// Runs `compile` only if the service has no middleware with this `identity` yet.
    pub(super) fn middleware(
        &self,
        identity: Key,
        compile: impl FnOnce() -> CompiledMiddleware,
    ) -> Result<CompiledMiddleware, String> {
        self.try_pay(Charge {
            resource: Resource::Middlewares,
            key: Some(identity),
            amount: 1,
        })?;
        if let Some((compiled, receipt)) = self.middlewares.borrow().get(&identity)
            && self.renew(receipt)
        {
            return Ok(compiled.clone());
        }
        let (compiled, receipt) = self.record(compile);
        if receipt.refused_after.is_none() {
            let mut middlewares = self.middlewares.borrow_mut();
            middlewares.insert(identity, (compiled.clone(), receipt));
        }
        Ok(compiled)
    }

    fn room(&self, resource: Resource) -> usize {
        resource.limit().saturating_sub(self.used(resource))
    }

    fn is_paid(&self, key: Option<Key>) -> bool {
        key.is_some_and(|key| self.ledger.borrow().paid.contains(&key))
    }

    fn has_room_for(&self, charges: &[Charge]) -> bool {
        let (mut needed, mut seen) = ([0; Resource::COUNT], HashSet::new());
        for charge in charges {
            if !self.is_paid(charge.key) && charge.key.is_none_or(|key| seen.insert(key)) {
                needed[charge.resource as usize] += charge.amount;
            }
            if needed[charge.resource as usize] > self.room(charge.resource) {
                return false;
            }
        }
        true
    }

    fn try_pay(&self, charge: Charge) -> Result<(), String> {
        if !self.is_paid(charge.key) && charge.amount > self.room(charge.resource) {
            return Err(self.refuse(charge.resource));
        }
        self.pay(charge);
        Ok(())
    }

    fn pay(&self, charge: Charge) {
        let mut ledger = self.ledger.borrow_mut();
        ledger.journal.push(charge);
        if charge.key.is_none_or(|key| ledger.paid.insert(key)) {
            ledger.used[charge.resource as usize] += charge.amount;
            ledger.digest = self.key((ledger.digest, charge));
        }
    }

    /// Uses up what is left of `resource`, so that later things are refused before they are built.
    pub(crate) fn exhaust(&self, resource: Resource) {
        let amount = self.room(resource);
        if amount > 0 {
            self.pay(Charge {
                resource,
                key: None,
                amount,
            });
        }
    }

    fn refuse(&self, resource: Resource) -> String {
        self.exhaust(resource);
        self.ledger.borrow_mut().refusals += 1;
        resource.refusal()
    }
}

/// Compiles regular expressions at a service's expense. Each use is charged, even of the same text,
/// since each has its own cache and takes its own time in a request.
pub(crate) struct PatternCompiler<'b> {
    budget: &'b TagBudget,
    owner: Key,
    compiled: Cell<usize>,
}

#[derive(Debug)]
pub(crate) enum PatternError {
    OverBudget(String),
    Invalid(regex::Error),
}

impl PatternCompiler<'_> {
    pub fn compile(&self, text: &str) -> Result<Pattern, PatternError> {
        let (budget, resource) = (self.budget, Resource::PatternBytes);
        let position = self.compiled.replace(self.compiled.get() + 1);
        let key = budget.key((self.owner, position, text));
        if !budget.is_paid(Some(key)) && budget.room(resource) == 0 {
            return Err(PatternError::OverBudget(budget.refuse(resource)));
        }
        let mut patterns = budget.patterns.borrow_mut();
        let sized = patterns
            .entry(key)
            .or_insert_with(|| SizedPattern::compile(text));
        let charge = Charge {
            resource,
            key: Some(key),
            amount: sized.size,
        };
        budget.try_pay(charge).map_err(PatternError::OverBudget)?;
        sized.pattern.clone().map_err(PatternError::Invalid)
    }
}

#[cfg(test)]
mod tests;
