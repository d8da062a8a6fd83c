//! Resolves the names in `middlewares=` to filters.
//!
//! A middleware may be defined by the same instance, by another service or in the config file, and
//! may be a chain of others. A name that cannot be resolved shuts the route, since it may be a
//! guard.

use std::sync::Arc;

use super::files::FILE;
use super::labels::{Fields, Reference, check_lengths, list, text, without_index};
use super::middlewares::{self, MiddlewareContext, MiddlewareError};
use super::reader::{RouteBuilder, SectionKind, SectionReader};
use super::tcp;
use crate::dialect::budget::Resource;
use crate::{FilterDefinition, FilterRef, UsersFile};

const CHAIN: &str = "chain.middlewares";
const MAX_DEPTH: usize = 8;
/// The most middlewares on one router, with its chains expanded.
const MAX_MIDDLEWARES: usize = 64;

/// The result of compiling one middleware. All instances and routers of a service share it.
#[derive(Debug, Clone)]
pub(in crate::dialect) struct CompiledMiddleware(Result<Arc<Filters>, MiddlewareError>);

/// A middleware's named filters, with the notes made on it.
#[derive(Debug)]
struct Filters {
    filters: Vec<FilterRef>,
    unsupported: Vec<String>,
    differences: Vec<String>,
}

/// The state of expanding one list of middlewares and the chains in it.
struct ChainExpansion<'a> {
    /// The service whose definitions take precedence, if another instance declared the router.
    owner: Option<&'a str>,
    depth: usize,
    seen: usize,
}

impl SectionReader<'_> {
    /// Exports the instance's middlewares to other services, and reports their errors, whether or
    /// not they are used.
    pub fn declare_middlewares(&mut self) {
        for (name, fields) in &self.section.middlewares {
            self.export(self.tag("middlewares", name), fields);
            self.check_middleware(name, fields);
        }
    }

    /// Reports a middleware's errors and notes.
    pub fn check_middleware(&mut self, name: &str, fields: &Fields) {
        if !is_chain(fields)
            && let Err(error) = self.compile(name, fields)
        {
            let tag = self.tag("middlewares", name);
            self.parsed.report_error(&tag, error.cause);
        }
    }

    /// The filters of `[filter.NAME]`, which wins over the middleware `NAME@file`.
    pub fn named_filter(&self, name: &str) -> Option<Vec<FilterRef>> {
        let filters = self.known.filters.as_ref();
        let exists = filters.is_none_or(|filters| filters.contains_key(name));
        self.known.expand_filter(name).ok().filter(|_| exists)
    }

    /// Appends the middleware `name@file`.
    fn add_from_file(
        &mut self,
        name: &str,
        expansion: &mut ChainExpansion,
        builder: &mut RouteBuilder,
    ) {
        let qualified = format!("{name}{FILE}");
        let defined = &self.file_objects().section.middlewares;
        if let Some(filters) = self.named_filter(name) {
            builder.route.filters.extend(filters);
        } else if let Some(fields) = defined.get(&qualified) {
            self.add_defined(&qualified, fields, expansion, builder);
        } else if !defined.is_empty() {
            builder.shut(format!("no file defines the middleware {qualified:?}"));
        } else if let Err(cause) = self.known.filter(name) {
            builder.shut(format!("the middleware {qualified:?}: {cause}"));
        }
    }

    /// Appends the filters of the middlewares in `names` to the route.
    pub fn add_middlewares(
        &mut self,
        names: &[&str],
        owner: Option<&str>,
        builder: &mut RouteBuilder,
    ) {
        let mut expansion = ChainExpansion {
            owner,
            depth: 0,
            seen: 0,
        };
        self.expand(names, &mut expansion, builder);
    }

    fn expand(
        &mut self,
        names: &[&str],
        expansion: &mut ChainExpansion,
        builder: &mut RouteBuilder,
    ) {
        for written in names {
            expansion.seen += 1;
            if expansion.depth > MAX_DEPTH || expansion.seen > MAX_MIDDLEWARES {
                return builder.shut(format!(
                    "a router may have {MAX_MIDDLEWARES} middlewares, in chains {MAX_DEPTH} deep"
                ));
            }
            if let Err(cause) = self.charge_use(&Fields::new()) {
                return builder.shut(cause);
            }
            match Reference::parse(written) {
                Reference::Catalog(name) => self.add_named(&name, expansion, builder),
                Reference::File(name) => self.add_from_file(&name, expansion, builder),
                _ => builder.shut(format!(
                    "the middleware {written:?} is neither in the catalog nor @file"
                )),
            }
        }
    }

    /// Appends the catalog's middleware `name`. If services define it differently, the first
    /// definition is used, with the guards of all.
    fn add_named(
        &mut self,
        name: &str,
        expansion: &mut ChainExpansion,
        builder: &mut RouteBuilder,
    ) {
        let own = self.section.middlewares.get(name);
        if expansion.owner.is_none()
            && let Some(fields) = own
        {
            return self.add_defined(name, fields, expansion, builder);
        }
        let tag = self.tag("middlewares", name);
        let mut found = self.import(tag.clone());
        // Importing has copied the conflicting definitions too, so each is charged even if it goes
        // unused.
        let mut conflicts = found.iter().skip(1);
        if let Err(cause) = conflicts.try_for_each(|(_, fields)| self.charge_use(fields)) {
            return builder.shut(cause);
        }
        if found
            .iter()
            .any(|(service, _)| Some(*service) == expansion.owner)
        {
            found.retain(|(service, _)| Some(*service) == expansion.owner);
        }
        let Some(((first, fields), others)) = found.split_first() else {
            builder.may_guard = true;
            return builder.report_undefined(format!("no tag defines the middleware {name:?}"));
        };
        self.add_defined(name, fields, expansion, builder);
        for (other, fields) in others.iter().filter(|(_, other)| other != fields) {
            let text = format!(
                "{first} and {other} define it differently: that of {first} is used, with the guards of both"
            );
            self.parsed.note_unsupported(&tag, text);
            let mut conflicting = RouteBuilder::default();
            self.add_defined(name, fields, expansion, &mut conflicting);
            builder.add_guards_of(conflicting);
        }
    }

    /// Appends one definition, which is a chain or a single middleware.
    fn add_defined(
        &mut self,
        name: &str,
        fields: &Fields,
        expansion: &mut ChainExpansion,
        builder: &mut RouteBuilder,
    ) {
        if let Err(cause) = self.charge_use(fields) {
            return builder.shut(cause);
        }
        if is_chain(fields) {
            expansion.depth += 1;
            self.expand(&list(fields, CHAIN), expansion, builder);
            expansion.depth -= 1;
            return;
        }
        match self.compile(name, fields) {
            Ok(filters) => builder.route.filters.extend(filters),
            Err(MiddlewareError { cause, may_guard }) => {
                builder.may_guard |= may_guard;
                builder
                    .errors
                    .push(format!("the middleware {name:?}: {cause}"));
            }
        }
    }

    /// Compiles a middleware that is not a chain, or takes it from the budget's cache.
    fn compile(&mut self, name: &str, fields: &Fields) -> Result<Vec<FilterRef>, MiddlewareError> {
        let tag = self.tag("middlewares", name);
        let unreadable = |cause| MiddlewareError {
            cause,
            may_guard: true,
        };
        let in_file = self.file_objects().section.middlewares.get(name);
        check_lengths(fields, in_file == Some(fields)).map_err(unreadable)?;
        if self.kind == SectionKind::Tcp {
            let filter = tcp::middleware(name, fields).map_err(unreadable)?;
            return Ok(vec![filter]);
        }
        let users_file = self.users_file(fields).map_err(unreadable)?;
        let digest = users_file.as_ref().map(|file| file.digest);
        let identity = self.budget.key((name, fields, digest));
        let context = MiddlewareContext::new(self.budget, identity, users_file.as_deref());
        let compile = || CompiledMiddleware(to_filters(name, fields, &context));
        let compiled = self.budget.middleware(identity, compile);
        let compiled = compiled.map_err(unreadable)?.0?;
        if self.reported.insert(identity) {
            for text in &compiled.unsupported {
                self.parsed.note_unsupported(&tag, text);
            }
            for text in &compiled.differences {
                self.parsed.note_difference(&tag, text);
            }
        }
        let filters = compiled.filters.iter();
        Ok(filters.map(|it| self.with_page_service(it)).collect())
    }

    /// Points an `errors` filter at the instances of the Traefik service that it names. If
    /// neither tags nor files define that, the name is taken to be the catalog's.
    fn with_page_service(&mut self, filter: &FilterRef) -> FilterRef {
        if let FilterRef::Inline(inline) = filter
            && let FilterDefinition::Errors(errors) = inline.definition()
            && let Some(name) = &errors.traefik_service
            && let Some((service, leaf)) = self.find_service(name)
        {
            let mut errors = errors.clone();
            errors.service = service;
            errors.traefik_service = Some(leaf);
            return FilterRef::inline(&inline.name, FilterDefinition::Errors(errors));
        }
        filter.clone()
    }

    /// Returns the users file that the middleware names, if any, and records its path so that the
    /// caller reads it.
    fn users_file(&mut self, fields: &Fields) -> Result<Option<Arc<UsersFile>>, String> {
        let path = text(fields, "basicauth.usersfile");
        if path.is_empty() {
            return Ok(None);
        }
        self.budget.charge(Resource::Files, path, 1)?;
        self.parsed.files.insert(path.to_owned());
        match self.files.get(path) {
            Some(Ok(file)) => Ok(Some(file.clone())),
            Some(Err(cause)) => Err(format!("`basicauth.usersfile` is unusable: {cause}")),
            None => Err("`basicauth.usersfile` has not been read yet".into()),
        }
    }
}

fn to_filters(
    name: &str,
    fields: &Fields,
    context: &MiddlewareContext<'_>,
) -> Result<Arc<Filters>, MiddlewareError> {
    let middleware = middlewares::compile(fields, context)?;
    let inline = |definition: FilterDefinition| FilterRef::inline(name, definition);
    Ok(Arc::new(Filters {
        filters: middleware.filters.into_iter().map(inline).collect(),
        unsupported: middleware.unsupported,
        differences: middleware.differences,
    }))
}

fn is_chain(fields: &Fields) -> bool {
    fields.keys().all(|key| without_index(key) == CHAIN)
}
