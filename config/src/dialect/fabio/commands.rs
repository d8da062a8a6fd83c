//! `route add`, `route del` and `route weight`, which run top to bottom over each instance's routes.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use super::line::{Addition, Line, Selection, destination};
use super::options::NOT_FIXED;
use super::target;
use crate::dialect::budget::Resource;
use crate::{Action, Address, Dialect, Problem, RouteSpec, RoutingSettings, TagBudget, Weight};

const MAX_COMMANDS: usize = 10_000;
/// For the globs of all services together, since one key can name any number of services.
const MAX_PATTERN_BYTES: usize = 16 << 20;
const MAX_PROBLEMS: usize = 100;
/// Tells an added instance from one that a catalog has at the same address.
const ADDED_TAG: &str = "fabio-route-add";

/// The text of each key under the KV path.
pub type FabioKeys = BTreeMap<String, String>;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct FabioCommands {
    commands: Vec<Command>,
    /// Positions in `commands`, by the service that they are for. `None` stands for all services.
    by_service: HashMap<Option<String>, Vec<usize>>,
    problems: Vec<Problem>,
}

#[derive(Debug, Clone, PartialEq)]
enum Command {
    Add(AddedInstance, Arc<RouteSpec>),
    Delete(Selection),
    Weigh(Selection, Weight),
}

/// What the commands that have been read so far have taken.
#[derive(Default)]
struct Budgets {
    by_service: HashMap<String, TagBudget>,
    pattern_bytes: usize,
}

/// What `route add` makes. Its routes come from [`FabioCommands::apply`].
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub struct AddedInstance {
    /// In lower case.
    pub service: String,
    /// The port is 0 if it only stands for redirects or shut routes.
    pub address: Address,
    pub tags: Vec<String>,
}

impl AddedInstance {
    pub fn all_in(keys: &FabioKeys) -> BTreeSet<Self> {
        let added = |(_, line)| match Line::parse(line) {
            Ok(Line::Add(addition)) => Some(Self::of(&addition)),
            _ => None,
        };
        lines(keys).take(MAX_COMMANDS).filter_map(added).collect()
    }

    fn of(addition: &Addition) -> Self {
        Self {
            service: addition.service.clone(),
            address: addition
                .address
                .clone()
                .unwrap_or(Address::new("0.0.0.0", 0)),
            tags: [&[ADDED_TAG.to_owned()], &addition.tags[..]].concat(),
        }
    }
}

/// Each line that should be a command, after its key and number.
fn lines(keys: &FabioKeys) -> impl Iterator<Item = (String, &str)> {
    keys.iter().flat_map(|(key, text)| {
        (1..)
            .zip(text.trim_start_matches('\u{feff}').lines().map(str::trim))
            .filter(|(_, line)| !line.is_empty() && !line.starts_with('#'))
            .filter(|(_, line)| !line.starts_with("//"))
            .map(move |(number, line)| (format!("{key} line {number}"), line))
    })
}

impl FabioCommands {
    /// A bad line is listed, and leaves the others standing.
    pub fn parse(keys: &FabioKeys, settings: &RoutingSettings) -> Self {
        let mut parsed = Self::default();
        if !settings.dialects.contains(&Dialect::Fabio) {
            return parsed;
        }
        let mut budgets = Budgets::default();
        let mut lines = lines(keys);
        for (id, (place, line)) in lines.by_ref().take(MAX_COMMANDS).enumerate() {
            match Line::parse(line) {
                Ok(Line::Add(addition)) => parsed.add(addition, &place, settings, &mut budgets),
                Ok(Line::Delete(selection)) => parsed.push(Command::Delete(selection)),
                Ok(Line::Weigh(selection, fixed)) => {
                    let weight =
                        fixed.map_or(NOT_FIXED, |fraction| Weight::Divided { fraction, id });
                    parsed.push(Command::Weigh(selection, weight));
                }
                Err(cause) => parsed.list("bad-command", &place, &cause),
            }
        }
        parsed.problems.truncate(MAX_PROBLEMS);
        if let Some((place, _)) = lines.next() {
            let cause = format!("this and all later lines are past the limit of {MAX_COMMANDS}");
            parsed.list("bad-command", &place, &cause);
        }
        parsed
    }

    fn push(&mut self, command: Command) {
        let service = match &command {
            Command::Add(added, _) => Some(added.service.clone()),
            Command::Delete(selection) | Command::Weigh(selection, _) => selection.service.clone(),
        };
        let positions = self.by_service.entry(service).or_default();
        positions.push(self.commands.len());
        self.commands.push(command);
    }

    fn add(
        &mut self,
        mut addition: Addition,
        place: &str,
        settings: &RoutingSettings,
        budgets: &mut Budgets,
    ) {
        let budget = budgets
            .by_service
            .entry(addition.service.clone())
            .or_default();
        if let Err(cause) = budget.charge(Resource::Routes, addition.source.group(), 1) {
            addition.options.fault = Some(cause);
        }
        let are_globs_spent = budgets.pattern_bytes >= MAX_PATTERN_BYTES;
        if are_globs_spent {
            budget.exhaust(Resource::PatternBytes);
        }
        let before = budget.used(Resource::PatternBytes);
        let target = target::compile(&addition.source, &addition.options, settings, budget);
        budgets.pattern_bytes += budget.used(Resource::PatternBytes) - before;
        if !are_globs_spent && budgets.pattern_bytes >= MAX_PATTERN_BYTES {
            let cause = format!(
                "the globs of all commands may take {} MiB once compiled, so later ones are refused",
                MAX_PATTERN_BYTES >> 20
            );
            let problem = Problem::new("bad-command", format!("{place}: {cause}"));
            self.problems.insert(0, problem);
        }
        if let Some(cause) = &target.fault {
            self.list("bad-command", place, cause);
        }
        for text in &target.unsupported {
            self.list("unsupported-command", place, text);
        }
        if let Some(mut route) = target.route {
            route.origin = format!("route add at {place}");
            self.push(Command::Add(AddedInstance::of(&addition), Arc::new(route)));
        }
    }

    fn list(&mut self, kind: &'static str, place: &str, text: &str) {
        self.problems
            .push(Problem::new(kind, format!("{place}: {text}")));
    }

    pub fn problems(&self) -> &[Problem] {
        &self.problems
    }

    /// Adds, deletes and reweighs the routes of one instance.
    pub fn apply(
        &self,
        service: &str,
        address: &Address,
        tags: &[String],
        routes: &mut Vec<Arc<RouteSpec>>,
    ) {
        if self.commands.is_empty() {
            return;
        }
        let service = service.to_lowercase();
        let lists = [None, Some(service.clone())].map(|key| self.by_service.get(&key));
        let mut positions: Vec<usize> = lists.into_iter().flatten().flatten().copied().collect();
        positions.sort();
        for position in positions {
            match &self.commands[position] {
                Command::Add(added, route)
                    if added.service == service
                        && added.address == *address
                        && added.tags == tags =>
                {
                    routes.push(route.clone());
                }
                Command::Delete(selection) if selection.has_instance(&service, tags) => {
                    routes.retain(|route| !selection.has_route(route, address));
                }
                Command::Weigh(selection, weight) if selection.has_instance(&service, tags) => {
                    let selected = routes
                        .iter_mut()
                        .filter(|r| selection.has_route(r, address));
                    for sharing in selected.filter_map(|r| Arc::make_mut(r).sharing.as_mut()) {
                        sharing.weight = *weight;
                    }
                }
                _ => {}
            }
        }
    }
}

impl Selection {
    fn has_instance(&self, service: &str, tags: &[String]) -> bool {
        self.service.as_ref().is_none_or(|named| named == service)
            && self
                .tags
                .iter()
                .all(|wanted| tags.iter().any(|tag| tag.trim() == wanted))
    }

    fn has_route(&self, route: &RouteSpec, address: &Address) -> bool {
        let group = route.sharing.as_ref().map_or("", |sharing| &sharing.group);
        let leads_to = |url: &String| match &route.action {
            Action::Redirect(_, location) => url.replace("/$path", "$path") == *location,
            _ => destination(url).is_some_and(|(_, named)| named == *address),
        };
        group.starts_with(super::source::GROUP_PREFIX)
            && self.group.as_ref().is_none_or(|named| named == group)
            && self.url.as_ref().is_none_or(leads_to)
    }
}
