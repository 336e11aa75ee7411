//! The table of routes. One cannot be added without saying what its caller needs.

use std::collections::HashMap;

use axum::Router;
use axum::extract::DefaultBodyLimit;
use axum::handler::Handler;
use axum::http::Method;
use axum::routing::{MethodFilter, on};

use super::Admin;

const MAX_BODY_BYTES: usize = 64 << 10;

/// What a caller must have, on the tenant, the namespace or the topic that the path names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    Nothing,
    /// Any role. What it answers with is the caller's own, or no tenant's.
    Login,
    /// Either grant, on the namespace itself.
    List,
    See,
    Consume,
    TenantAdmin,
    SuperUser,
}

pub type Rules = HashMap<String, Vec<(Method, Need)>>;

pub struct Routes {
    pub router: Router<Admin>,
    pub rules: Rules,
    /// These two hold for the routes that are added next.
    pub prefix: &'static str,
    pub max_body_bytes: usize,
}

macro_rules! methods {
    ($($name:ident $method:ident)*) => {$(
        pub fn $name<T: 'static>(self, need: Need, handler: impl Handler<T, Admin>) -> Self {
            let Self { routes, path } = self;
            routes.rules.entry(path.clone()).or_default().push((Method::$method, need));
            let route = on(MethodFilter::$method, handler).layer(DefaultBodyLimit::max(routes.max_body_bytes));
            routes.router = std::mem::take(&mut routes.router).route(&path, route);
            Self { routes, path }
        }
    )*};
}

pub struct Path<'a> {
    routes: &'a mut Routes,
    path: String,
}

impl Path<'_> {
    methods! { get GET put PUT post POST delete DELETE }
}

impl Routes {
    pub fn all() -> Self {
        let mut routes =
            Self { router: Router::new(), rules: Rules::new(), prefix: "", max_body_bytes: 0 };
        for add in [
            super::brokers::routes,
            super::apply::routes,
            super::console::routes,
            super::metrics::routes,
            super::overview::routes,
            super::why::routes,
            super::backups::routes,
            super::disk::routes,
            super::rebalance::routes,
            super::cluster::routes,
            super::clusters::routes,
            super::grants::routes,
            super::limits::routes,
            super::pulsar_limits::routes,
            super::policies::routes,
            super::schemas::routes,
            super::messages::routes,
            super::queues::routes,
            super::routers::routes,
            super::scan::routes,
            super::tenants::routes,
            super::topics::routes,
            super::subscriptions::routes,
        ] {
            (routes.prefix, routes.max_body_bytes) = ("/admin/v2", MAX_BODY_BYTES);
            add(&mut routes);
        }
        routes
    }

    pub fn at(&mut self, path: impl std::fmt::Display) -> Path<'_> {
        Path { path: format!("{}{path}", self.prefix), routes: self }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    /// The matrix of roles in `tests/it/tenancy` walks that file against a running broker.
    #[test]
    fn every_route_is_in_the_matrix_with_its_rule() {
        let line = |(path, rules): (String, Vec<(Method, Need)>)| {
            rules.iter().fold(path, |line, (method, need)| format!("{line} {method}={need:?}"))
        };
        let served: BTreeSet<_> = Routes::all().rules.into_iter().map(line).collect();
        let walked =
            include_str!("../../tests/it/tenancy/routes.txt").lines().map(str::to_owned).collect();
        let differing: Vec<_> = served.symmetric_difference(&walked).cloned().collect();
        assert!(
            differing.is_empty(),
            "these are served or in routes.txt, and not both:\n{}",
            differing.join("\n")
        );
    }
}
