//! Runs Fabio's route commands: `route add`, `route del` and `route weight`.
//!
//! The commands come from Consul KV, and are parsed once for each change. The control plane then
//! applies them, top to bottom, to the routes of each instance.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use super::line::{AddCommand, Line, Selection, destination};
use super::options::EQUAL_SHARE;
use super::target;
use crate::dialect::budget::Resource;
use crate::{Action, Address, Dialect, Problem, RouteSpec, RoutingSettings, TagBudget, Weight};

const MAX_COMMANDS: usize = 10_000;
/// The limit for the globs of all services together, since one key can name any number of services.
const MAX_PATTERN_BYTES: usize = 16 << 20;
const MAX_PROBLEMS: usize = 100;
/// The tag that distinguishes an added instance from a catalog's instance at the same address.
const ADDED_TAG: &str = "fabio-route-add";

/// The text of each key under the KV path.
pub type FabioKeys = BTreeMap<String, String>;

/// Fabio's route commands, parsed and indexed by service.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct FabioCommands {
    commands: Vec<Command>,
    /// Positions in `commands`, by the service that they are for. `None` stands for all services.
    by_service: HashMap<Option<String>, Vec<usize>>,
    problems: Vec<Problem>,
}

/// A command that is ready to apply.
#[derive(Debug, Clone, PartialEq)]
enum Command {
    Add(AddedInstance, Arc<RouteSpec>),
    Delete(Selection),
    Weigh(Selection, Weight),
}

/// The budgets that the commands parsed so far have been charged to.
#[derive(Default)]
struct Budgets {
    by_service: HashMap<String, TagBudget>,
    pattern_bytes: usize,
}

/// An instance that a `route add` command creates. Its routes come from [`FabioCommands::apply`].
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub struct AddedInstance {
    /// The service's name, in lower case.
    pub service: String,
    /// The destination. The port is 0 if the instance only carries redirects or shut routes.
    pub address: Address,
    pub tags: Vec<String>,
}

impl AddedInstance {
    /// Returns the instances that the `route add` commands in `keys` create.
    pub fn all_in(keys: &FabioKeys) -> BTreeSet<Self> {
        let added = |(_, line)| match Line::parse(line) {
            Ok(Line::Add(command)) => Some(Self::of(&command)),
            _ => None,
        };
        lines(keys).take(MAX_COMMANDS).filter_map(added).collect()
    }

    fn of(command: &AddCommand) -> Self {
        Self {
            service: command.service.clone(),
            address: command
                .address
                .clone()
                .unwrap_or(Address::new("0.0.0.0", 0)),
            tags: [&[ADDED_TAG.to_owned()], &command.tags[..]].concat(),
        }
    }
}

/// Yields the location and the text of each line that is neither blank nor a comment.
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
    /// Parses the commands in `keys`. A bad line becomes a problem, and the other lines still
    /// apply. There are no commands unless the Fabio dialect is on.
    pub fn parse(keys: &FabioKeys, settings: &RoutingSettings) -> Self {
        let mut parsed = Self::default();
        if !settings.dialects.contains(&Dialect::Fabio) {
            return parsed;
        }
        let mut budgets = Budgets::default();
        let mut lines = lines(keys);
        for (id, (place, line)) in lines.by_ref().take(MAX_COMMANDS).enumerate() {
            match Line::parse(line) {
                Ok(Line::Add(command)) => parsed.add(command, &place, settings, &mut budgets),
                Ok(Line::Delete(selection)) => parsed.push(Command::Delete(selection)),
                Ok(Line::Weigh(selection, fixed)) => {
                    let weight =
                        fixed.map_or(EQUAL_SHARE, |fraction| Weight::Divided { fraction, id });
                    parsed.push(Command::Weigh(selection, weight));
                }
                Err(cause) => parsed.add_problem("bad-command", &place, &cause),
            }
        }
        parsed.problems.truncate(MAX_PROBLEMS);
        if let Some((place, _)) = lines.next() {
            let cause = format!("this and all later lines are past the limit of {MAX_COMMANDS}");
            parsed.add_problem("bad-command", &place, &cause);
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

    /// Compiles a `route add` command to a route, and reports its problems.
    fn add(
        &mut self,
        mut command: AddCommand,
        place: &str,
        settings: &RoutingSettings,
        budgets: &mut Budgets,
    ) {
        let budget = budgets
            .by_service
            .entry(command.service.clone())
            .or_default();
        if let Err(cause) = budget.charge(Resource::Routes, command.source.group(), 1) {
            command.options.error = Some(cause);
        }
        let are_globs_spent = budgets.pattern_bytes >= MAX_PATTERN_BYTES;
        if are_globs_spent {
            budget.exhaust(Resource::PatternBytes);
        }
        let before = budget.used(Resource::PatternBytes);
        let target = target::compile(&command.source, &command.options, settings, budget);
        budgets.pattern_bytes += budget.used(Resource::PatternBytes) - before;
        if !are_globs_spent && budgets.pattern_bytes >= MAX_PATTERN_BYTES {
            let cause = format!(
                "the globs of all commands may take {} MiB once compiled, so later ones are refused",
                MAX_PATTERN_BYTES >> 20
            );
            let problem = Problem::new("bad-command", format!("{place}: {cause}"));
            self.problems.insert(0, problem);
        }
        if let Some(cause) = &target.error {
            self.add_problem("bad-command", place, cause);
        }
        for text in &target.unsupported {
            self.add_problem("unsupported-command", place, text);
        }
        if let Some(mut route) = target.route {
            route.origin = format!("route add at {place}");
            self.push(Command::Add(AddedInstance::of(&command), Arc::new(route)));
        }
    }

    fn add_problem(&mut self, kind: &'static str, place: &str, text: &str) {
        self.problems
            .push(Problem::new(kind, format!("{place}: {text}")));
    }

    /// The problems found in the commands, each with its key and line number.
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
        let has_destination = |url: &String| match &route.action {
            Action::Redirect(_, location) => url.replace("/$path", "$path") == *location,
            _ => destination(url).is_some_and(|(_, named)| named == *address),
        };
        group.starts_with(super::source::GROUP_PREFIX)
            && self.group.as_ref().is_none_or(|named| named == group)
            && self.url.as_ref().is_none_or(has_destination)
    }
}
