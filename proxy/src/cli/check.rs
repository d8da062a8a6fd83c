//! `tagway check`: validation with no proxy and no network.

use std::path::PathBuf;

use clap::Args;
use tagway_config::{Config, InstanceTags, Overrides};

use super::show::print;

#[derive(Args)]
#[group(required = true, multiple = true)]
pub struct CheckArgs {
    /// A config file; its colors and listeners also apply to the tags
    file: Option<PathBuf>,
    /// A tag of one instance; may repeat
    #[arg(long = "tag", value_name = "TAG")]
    tags: Vec<String>,
}

pub fn run(args: CheckArgs) -> anyhow::Result<()> {
    let config = Config::load(args.file.as_deref(), &Overrides::default())?;
    let mut known = config.routing.known.clone();
    match &args.file {
        Some(file) => print(format!("{}: ok", file.display()))?,
        None => known.listeners = None,
    }
    if args.tags.is_empty() {
        return Ok(());
    }
    let tags = InstanceTags::parse(&args.tags, &known);
    if !tags.errors.is_empty() {
        let errors: Vec<_> = tags.errors.iter().map(ToString::to_string).collect();
        anyhow::bail!(errors.join("\nerror: "));
    }
    let routes: Vec<_> = tags
        .routes
        .iter()
        .map(|route| route.matcher.to_string())
        .collect();
    let routes = if routes.is_empty() {
        "none".into()
    } else {
        routes.join(", ")
    };
    print(format!("tags: ok (pool: {}; routes: {routes})", tags.pool))
}
