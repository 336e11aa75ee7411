//! The examples at the end of each `--help`. A command shows those that start with its name.

use clap::Command;

/// One example per line. Some commands instead define their examples beside their flags.
const EXAMPLES: &str = r#"
serve --data-dir /var/lib/geminga --cores 2-5
serve --peers a.example.com,b.example.com,c.example.com --peer-secret peer.secret --advertise a.example.com --auth-secret-key secret.key
serve --etcd http://127.0.0.1:2379 --object-store s3://bucket/geminga --advertise 127.0.0.1
top --sort backlog
doctor --config /etc/geminga/geminga.toml
tune --data-dir /var/lib/geminga --goal latency > geminga.toml
config check /etc/geminga/geminga.toml
config show --cores 0,1 --memory 2G
completions bash > ~/.local/share/bash-completion/completions/geminga
export > setup.toml
apply setup.toml --dry-run
import definitions.json
migrate pulsar-setup --pulsar-url http://pulsar.example.com:8080 > setup.toml
migrate pulsar-positions shop/eu -s billing --pulsar-url http://pulsar.example.com:8080
du
verify --data-dir /var/lib/geminga
repair --data-dir /var/lib/geminga
broker describe
broker update --max-storage 500G
cluster status
cluster drain 2
cluster remove 2
cluster grow --shards 24
cluster recover --lost 4,5 --dry-run
cluster recover --data-dir /var/lib/geminga
cluster recover --etcd http://127.0.0.1:2379 --object-store s3://bucket/geminga
clusters create us-east1 --url geminga://east.example.com:6640 --token file:east.token
clusters update us-east1 --broker-url pulsar://east.example.com:6650
clusters list
clusters describe us-east1
clusters delete us-east1
tenants create shop --admin-roles shop-admin
tenants update shop --publish-rate 20k --max-storage 100G
tenants list
tenants describe shop
tenants delete shop
users create web --namespace shop/eu --password-file web.password
users update web --password-file -
users list
users delete web
namespaces create shop/eu --backlog-quota 10G --message-ttl 7d
namespaces update shop/eu --retention-time 24h
namespaces list shop
namespaces describe shop/eu
namespaces grant shop/eu --role web --actions produce,consume
namespaces revoke shop/eu --role web
namespaces permissions shop/eu
namespaces delete shop/eu
topics create orders --partitions 8
topics list shop/eu
topics describe orders
topics peek orders --from 15m --filter "region = 'eu'"
topics update orders --partitions 16
topics grant orders --role billing --actions consume
topics revoke orders --role billing
topics permissions orders
topics compact prices
topics delete orders
routers create events --type topic
routers update events --unroutable refuse
routers list
routers describe events
routers bind events orders --key "orders.#"
routers unbind events orders --key "orders.#"
routers test events --key orders.eu.paid
routers delete events
subscriptions create orders billing --from earliest
subscriptions update orders billing --delivery-limit 5 --dead-letter-topic failed
subscriptions redrive orders billing --count 100
subscriptions list orders
subscriptions describe orders billing
subscriptions why orders billing
subscriptions seek orders billing --to 15m
subscriptions delete orders billing
transactions list
transactions list orders
transactions abort 3:29480000000000000 --topic orders
tokens create-secret-key --output secret.key
tokens create --secret-key secret.key --subject admin --expiry 1h
"#;

pub fn add(root: Command) -> Command {
    root.mut_subcommands(|command| add_under("", command))
}

fn add_under(prefix: &str, command: Command) -> Command {
    let name = format!("{prefix}{} ", command.get_name());
    let own = EXAMPLES.lines().filter(|line| format!("{line} ").starts_with(&name));
    let own: Vec<_> = own.map(|line| format!("\n  geminga {line}")).collect();
    let command = command.mut_subcommands(|inner| add_under(&name, inner));
    match own.len() {
        0 => command,
        count => command.after_help(format!(
            "Example{}:{}",
            if count > 1 { "s" } else { "" },
            own.concat()
        )),
    }
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;
    use crate::cli::Arguments;

    fn check(command: &Command) {
        let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
        assert!(
            help.contains("Example") && help.contains("geminga "),
            "{} has no example",
            command.get_name()
        );
        command.get_subcommands().for_each(check);
    }

    #[test]
    fn every_command_is_well_formed_and_has_an_example_that_it_takes() {
        let mut root = add(Arguments::command());
        root.clone().debug_assert();
        check(&root);
        for line in EXAMPLES.trim().lines() {
            let parts = line.split(" > ").next().unwrap().split('"').enumerate();
            let words = parts.flat_map(|(place, part)| {
                if place % 2 == 0 { part.split_whitespace().collect() } else { vec![part] }
            });
            root.try_get_matches_from_mut(["geminga"].into_iter().chain(words))
                .unwrap_or_else(|error| panic!("{line}: {error}"));
        }
    }
}
