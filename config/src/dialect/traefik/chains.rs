//! From the names in `middlewares=` to filters, wherever they are defined.

use std::sync::Arc;

use super::labels::{Fields, Reference, check_lengths, list, text, without_index};
use super::middlewares::{self, Fault, Supplies};
use super::reader::{Draft, Kind, Reader};
use super::tcp;
use crate::dialect::budget::Resource;
use crate::{FilterRef, UsersFile};

const CHAIN: &str = "chain.middlewares";
const MAX_DEPTH: usize = 8;
/// For one router, with its chains written out.
const MAX_MIDDLEWARES: usize = 64;

/// The instances and routers of a service share what one middleware compiles to.
#[derive(Debug, Clone)]
pub(in crate::dialect) struct CompiledMiddleware(Result<Arc<Filters>, Fault>);

#[derive(Debug)]
struct Filters {
    filters: Vec<FilterRef>,
    unsupported: Vec<String>,
    differences: Vec<String>,
}

/// The walk through one list of middlewares.
struct Walk<'a> {
    /// The catalog service whose definitions come first, if that is not this instance.
    owner: Option<&'a str>,
    depth: usize,
    seen: usize,
}

impl Reader<'_> {
    /// Offers the instance's middlewares to other services, and reports on them, used or not.
    pub fn declare_middlewares(&mut self) {
        for (name, fields) in &self.section.middlewares {
            let tag = self.tag("middlewares", name);
            self.export(tag.clone(), fields);
            if !is_chain(fields)
                && let Err(fault) = self.compile(name, fields)
            {
                self.read.refuse(&tag, fault.cause);
            }
        }
    }

    pub fn add_middlewares(&mut self, names: &[&str], owner: Option<&str>, draft: &mut Draft) {
        let mut walk = Walk {
            owner,
            depth: 0,
            seen: 0,
        };
        self.walk(names, &mut walk, draft);
    }

    fn walk(&mut self, names: &[&str], walk: &mut Walk, draft: &mut Draft) {
        for written in names {
            walk.seen += 1;
            if walk.depth > MAX_DEPTH || walk.seen > MAX_MIDDLEWARES {
                return draft.shut(format!(
                    "a router may have {MAX_MIDDLEWARES} middlewares, in chains {MAX_DEPTH} deep"
                ));
            }
            if let Err(cause) = self.charge_use(&Fields::new()) {
                return draft.shut(cause);
            }
            match Reference::parse(written) {
                Reference::Catalog(name) => self.add_named(&name, walk, draft),
                Reference::File(name) => match self.known.filter(&name) {
                    Ok(filter) => draft.route.filters.push(filter),
                    Err(cause) => draft.shut(format!("the middleware {written:?}: {cause}")),
                },
                _ => draft.shut(format!(
                    "the middleware {written:?} is neither in the catalog nor @file"
                )),
            }
        }
    }

    fn add_named(&mut self, name: &str, walk: &mut Walk, draft: &mut Draft) {
        let own = self.section.middlewares.get(name);
        if let Some(fields) = own.filter(|_| walk.owner.is_none()) {
            return self.add_defined(name, fields, walk, draft);
        }
        let tag = self.tag("middlewares", name);
        let mut found = self.import(tag.clone());
        // Rival definitions have been copied too, even those that will not be used.
        let mut rivals = found.iter().skip(1);
        if let Err(cause) = rivals.try_for_each(|(_, fields)| self.charge_use(fields)) {
            return draft.shut(cause);
        }
        if found
            .iter()
            .any(|(service, _)| Some(*service) == walk.owner)
        {
            found.retain(|(service, _)| Some(*service) == walk.owner);
        }
        let Some(((first, fields), others)) = found.split_first() else {
            return draft.shut(format!("no tag defines the middleware {name:?}"));
        };
        self.add_defined(name, fields, walk, draft);
        for (other, fields) in others.iter().filter(|(_, other)| other != fields) {
            let text = format!(
                "{first} and {other} define it differently: that of {first} is used, with the guards of both"
            );
            self.read.note_unsupported(&tag, text);
            let mut rival = Draft::default();
            self.add_defined(name, fields, walk, &mut rival);
            for guard in rival.route.filters.into_iter().filter(FilterRef::is_guard) {
                if !draft.route.filters.contains(&guard) {
                    draft.route.filters.push(guard);
                }
            }
            if rival.may_guard {
                rival.faults.into_iter().for_each(|cause| draft.shut(cause));
            }
        }
    }

    fn add_defined(&mut self, name: &str, fields: &Fields, walk: &mut Walk, draft: &mut Draft) {
        if let Err(cause) = self.charge_use(fields) {
            return draft.shut(cause);
        }
        if is_chain(fields) {
            walk.depth += 1;
            self.walk(&list(fields, CHAIN), walk, draft);
            walk.depth -= 1;
            return;
        }
        match self.compile(name, fields) {
            Ok(filters) => draft.route.filters.extend(filters),
            Err(Fault { cause, may_guard }) => {
                draft.may_guard |= may_guard;
                draft
                    .faults
                    .push(format!("the middleware {name:?}: {cause}"));
            }
        }
    }

    fn compile(&mut self, name: &str, fields: &Fields) -> Result<Vec<FilterRef>, Fault> {
        let tag = self.tag("middlewares", name);
        let unreadable = |cause| Fault {
            cause,
            may_guard: true,
        };
        check_lengths(fields).map_err(unreadable)?;
        if self.kind == Kind::Tcp {
            let networks = tcp::admitted(fields).map_err(unreadable)?;
            if networks.is_none() {
                self.read
                    .note_unsupported(&tag, "inflightconn has no effect");
            }
            return Ok(networks.into_iter().map(FilterRef::Allow).collect());
        }
        let users_file = self.users_file(fields).map_err(unreadable)?;
        let digest = users_file.as_ref().map(|file| file.digest);
        let identity = self.budget.key((name, fields, digest));
        let supplies = Supplies::new(self.budget, identity, users_file.as_deref());
        let compile = || CompiledMiddleware(to_filters(name, fields, &supplies));
        let compiled = self.budget.middleware(identity, compile);
        let compiled = compiled.map_err(unreadable)?.0?;
        if self.reported.insert(identity) {
            for text in &compiled.unsupported {
                self.read.note_unsupported(&tag, text);
            }
            for text in &compiled.differences {
                self.read.note_difference(&tag, text);
            }
        }
        Ok(compiled.filters.clone())
    }

    /// The file that the middleware names, if any. This also asks for it to be read.
    fn users_file(&mut self, fields: &Fields) -> Result<Option<Arc<UsersFile>>, String> {
        let path = text(fields, "basicauth.usersfile");
        if path.is_empty() {
            return Ok(None);
        }
        self.budget.charge(Resource::Files, path, 1)?;
        self.read.files.insert(path.to_owned());
        match self.files.get(path) {
            Some(Ok(file)) => Ok(Some(file.clone())),
            Some(Err(cause)) => Err(format!("`basicauth.usersfile` is unusable: {cause}")),
            None => Err("`basicauth.usersfile` has not been read yet".into()),
        }
    }
}

fn to_filters(name: &str, fields: &Fields, supplies: &Supplies<'_>) -> Result<Arc<Filters>, Fault> {
    let middleware = middlewares::compile(fields, supplies)?;
    let inline = |spec| FilterRef::inline(name, spec);
    Ok(Arc::new(Filters {
        filters: middleware.filters.into_iter().map(inline).collect(),
        unsupported: middleware.unsupported,
        differences: middleware.differences,
    }))
}

fn is_chain(fields: &Fields) -> bool {
    fields.keys().all(|key| without_index(key) == CHAIN)
}
