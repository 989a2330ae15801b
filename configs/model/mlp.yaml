_target_: lightning_mp.app.networks.MLP
context: 20
embedding: 50
hidden: 500
