_target_: lightning_mp.app.networks.MLP
context: ${built_in:20}
embedding: ${built_in:50}
hidden: ${built_in:500}
