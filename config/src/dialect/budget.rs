//! Limits the memory and work that one service's tags may take, over all its instances.
//!
//! Tags are read oldest instance first, and each costly object is charged as it is built. An object
//! that several instances declare identically is charged and built once. The outcome depends only
//! on the tags and their order, so every replica refuses the same objects.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, Hash, RandomState};

use super::traefik::CompiledMiddleware;
use crate::Pattern;
use crate::filter::{MIN_PATTERN_SIZE, SizedPattern};

const PATTERN_BYTES: usize = 2 << 20;
/// How many times larger the limits are for Traefik's files, which an operator writes.
const FILE_SCALE: usize = 64;

/// A kind of cost that has its own limit.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Resource {
    Routes,
    /// Routes that are refused, but are kept as shut routes because they have a guard.
    ShutRoutes,
    /// The compiled size of regular expressions and globs.
    PatternBytes,
    Middlewares,
    /// The size of a middleware's tags, or of another service's router, charged at each use.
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

    fn over_budget_message(self, limit: usize) -> String {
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

/// Identifies an object within one service, by a keyed hash of the object's definition.
pub(crate) type Key = u64;

/// An amount of one resource, charged for one object or one piece of work.
#[derive(Debug, Clone, Copy, Hash)]
struct Charge {
    resource: Resource,
    /// The object that is paid for. `None` for work, which is charged each time that it is done.
    key: Option<Key>,
    amount: usize,
}

/// The charges that reading one instance's tags made to its service's budget.
#[derive(Debug, Clone, Default)]
pub struct Receipt {
    charges: Vec<Charge>,
    /// Set if a charge was refused: the digest of the budget's usage before the tags were read.
    refused_after: Option<u64>,
}

impl Receipt {
    /// Whether the budget had no room for something.
    pub fn has_refusal(&self) -> bool {
        self.refused_after.is_some()
    }
}

/// The charges made since the last call of [`TagBudget::finish`].
#[derive(Debug, Default)]
struct BudgetUsage {
    used: [usize; Resource::COUNT],
    /// The objects that have been paid for, and are free from then on.
    paid: HashSet<Key>,
    /// A hash of all charges so far, in their order.
    digest: u64,
    /// Every accepted charge, even for an object that was paid for already. Receipts are cut from
    /// this list.
    journal: Vec<Charge>,
    refusals: usize,
}

/// A service's budget, with the expressions and middlewares that it has paid for.
///
/// For each instance in turn, call [`renew`](Self::renew) if its tags were read before, and else
/// [`InstanceTags::read_within`](crate::InstanceTags::read_within). Then call [`finish`](Self::finish).
#[derive(Debug, Default)]
pub struct TagBudget {
    hasher: RandomState,
    /// Whether the limits are those for Traefik's files.
    is_wide: Cell<bool>,
    usage: RefCell<BudgetUsage>,
    patterns: RefCell<HashMap<Key, SizedPattern>>,
    middlewares: RefCell<HashMap<Key, (CompiledMiddleware, Receipt)>>,
}

impl TagBudget {
    /// Repeats the charges of an earlier read of some tags. Returns false, and charges nothing, if
    /// the tags must be read again because the result could differ.
    pub fn renew(&self, receipt: &Receipt) -> bool {
        let is_valid = match receipt.refused_after {
            Some(digest) => digest == self.usage.borrow().digest,
            None => self.has_room_for(&receipt.charges),
        };
        if is_valid {
            receipt.charges.iter().for_each(|charge| self.pay(*charge));
        }
        is_valid
    }

    /// Frees the cached objects that no instance has asked for, and makes the whole budget
    /// available again.
    pub fn finish(&mut self) {
        let paid = self.usage.take().paid;
        self.patterns.get_mut().retain(|key, _| paid.contains(key));
        let middlewares = self.middlewares.get_mut();
        middlewares.retain(|key, _| paid.contains(key));
    }

    pub(crate) fn key(&self, of: impl Hash) -> Key {
        self.hasher.hash_one(of)
    }

    pub(crate) fn used(&self, resource: Resource) -> usize {
        self.usage.borrow().used[resource as usize]
    }

    /// Charges `amount` for an object, unless the same object has been paid for already.
    pub(crate) fn charge(
        &self,
        resource: Resource,
        object: impl Hash,
        amount: usize,
    ) -> Result<(), String> {
        self.try_pay(Charge {
            resource,
            key: Some(self.key((resource, object))),
            amount,
        })
    }

    /// Charges `amount` for work, which is never shared.
    pub(crate) fn charge_work(&self, resource: Resource, amount: usize) -> Result<(), String> {
        self.try_pay(Charge {
            resource,
            key: None,
            amount,
        })
    }

    /// Runs `read`, and returns its result with a receipt for the charges that it made.
    pub(crate) fn record<T>(&self, read: impl FnOnce() -> T) -> (T, Receipt) {
        let before = self.usage.borrow();
        let start = before.journal.len();
        let refusals = before.refusals;
        let digest = before.digest;
        drop(before);
        let value = read();
        let after = self.usage.borrow();
        let receipt = Receipt {
            charges: after.journal[start..].to_vec(),
            refused_after: (after.refusals > refusals).then_some(digest),
        };
        (value, receipt)
    }

    /// Returns a compiler for the regular expressions of one rule, route or middleware. `owner`
    /// must identify that object within the service.
    pub(crate) fn patterns_of(&self, owner: impl Hash) -> PatternCompiler<'_> {
        PatternCompiler {
            budget: self,
            owner: self.key(owner),
            compiled: Cell::new(0),
        }
    }

    /// Returns the middleware with this `identity`. Runs `compile` only if the cache has none that
    /// the budget can still pay for.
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

    /// Raises the limits to those for Traefik's files.
    pub(crate) fn widen(&self) {
        self.is_wide.set(true);
    }

    fn limit(&self, resource: Resource) -> usize {
        let scale = if self.is_wide.get() { FILE_SCALE } else { 1 };
        resource.limit() * scale
    }

    fn remaining(&self, resource: Resource) -> usize {
        self.limit(resource).saturating_sub(self.used(resource))
    }

    fn is_paid(&self, key: Option<Key>) -> bool {
        key.is_some_and(|key| self.usage.borrow().paid.contains(&key))
    }

    fn has_room_for(&self, charges: &[Charge]) -> bool {
        let mut needed = [0; Resource::COUNT];
        let mut seen = HashSet::new();
        for charge in charges {
            if !self.is_paid(charge.key) && charge.key.is_none_or(|key| seen.insert(key)) {
                needed[charge.resource as usize] += charge.amount;
            }
            if needed[charge.resource as usize] > self.remaining(charge.resource) {
                return false;
            }
        }
        true
    }

    fn try_pay(&self, charge: Charge) -> Result<(), String> {
        if !self.is_paid(charge.key) && charge.amount > self.remaining(charge.resource) {
            return Err(self.refuse(charge.resource));
        }
        self.pay(charge);
        Ok(())
    }

    fn pay(&self, charge: Charge) {
        let mut usage = self.usage.borrow_mut();
        usage.journal.push(charge);
        if charge.key.is_none_or(|key| usage.paid.insert(key)) {
            usage.used[charge.resource as usize] += charge.amount;
            usage.digest = self.key((usage.digest, charge));
        }
    }

    /// Uses up the rest of `resource`, so that later objects are refused before they are built.
    pub(crate) fn exhaust(&self, resource: Resource) {
        let amount = self.remaining(resource);
        if amount > 0 {
            self.pay(Charge {
                resource,
                key: None,
                amount,
            });
        }
    }

    /// Records a refused charge, and returns its error message.
    fn refuse(&self, resource: Resource) -> String {
        self.exhaust(resource);
        self.usage.borrow_mut().refusals += 1;
        resource.over_budget_message(self.limit(resource))
    }
}

/// Compiles regular expressions and charges them to a service's budget. Each use is charged, even
/// of the same text, since each has its own cache and takes its own time in a request.
pub(crate) struct PatternCompiler<'b> {
    budget: &'b TagBudget,
    owner: Key,
    /// How many expressions the owner has compiled. The count keeps their keys distinct.
    compiled: Cell<usize>,
}

/// Why a regular expression from a tag was refused.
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
        if !budget.is_paid(Some(key)) && budget.remaining(resource) == 0 {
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
