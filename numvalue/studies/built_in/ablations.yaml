# In one folder with the study `paper`, it reuses that one's runs of MLP and Plain.
format_version: 1
title: What each part of the method brings
recipe: nupa-study
methods:
  MLP: {method.encoder: mlp}
  Without L_emb: {method.emb_weight: 0}
  Without L_rec: {method.rec_weight: 0}
  Constant <num>: {method.encoder: constant}
  Plain: {method.name: plain}
baseline: MLP
seeds: [1, 2, 3]
longer: {lengths: [8, 10, 14, 20, 40, 80], per_length: 2}
